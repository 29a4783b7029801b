{% from "products/gather.cl" import each_tap, inside, locate with context %}
{% from "products/registers.cl" import add_products, clear_sums, spill_sums, vector with context %}
{% set width, line = block.width, block.panels * block.vectors %}
const int inner = (uint)tile % {{ counts[1] }}, outer = (uint)tile / {{ counts[1] }} % {{ counts[0] }};
const int batch = (uint)tile / {{ counts[1] }} / {{ counts[0] }};
const int top = {{ "outer" if by_rows else "inner" }} * {{ tile_rows }};
const int left = {{ "inner" if by_rows else "outer" }} * {{ tile_columns }};
const int bottom = min(top + {{ tile_rows }}, {{ problem.rows }});
const int right = min(left + {{ tile_columns }}, {{ problem.columns }});
{% if pace %}
// The next tile's weights follow this one's, and arrive from memory while it is computed.
const global char* ahead = (const global char*)({{ weights.pointer }}
    + {{ weights.offset("batch", "(right + %d) / %d" % (block.panel - 1, block.panel), 0, 0) }});
{% endif %}

for (int first = top; first < bottom; first += {{ block.rows }}) {
    // A row past the end repeats the last one, and is not stored.
{% for r in range(block.rows) %}
    {{ locate(r, "min(first + %d, bottom - 1)" % r) }}
{% endfor %}
    for (int block = left; block < right; block += {{ block.columns }}) {
{% for p in range(block.panels) %}
        const global {{ vector }}* panel{{ p }} = (const global {{ vector }}*)({{ weights.pointer }}
            + {{ weights.offset("batch", "min(block + %d, right - 1) / %d" % (p * block.panel, block.panel), 0, 0) }});
{% endfor %}
        {{ clear_sums() }}
{% call each_tap() %}
{% for r in range(block.rows) %}
        const global float* run{{ r }} = {% if zeros %}!{{ inside(r) }} ? {{ zeros.pointer }} : {% endif %}{{ source.pointer }} + (corner{{ r }} + shift);
{% endfor %}
        {{ add_products(problem.channels, source.view.strides[-1], pace) }}
{% endcall %}

        // Through an array, so that the epilogue is compiled for one row only.
        {{ vector }} sums[{{ block.rows }}][{{ line }}];
        {{ spill_sums("sums[%d][%d]") }}
#pragma unroll 1
        for (int r = 0; r < min({{ block.rows }}, bottom - first); ++r) {
            const int row = first + r;
#pragma unroll {{ block.vectors }}
            for (int v = 0; v < {{ line }}; ++v) {
                const int column = block + v * {{ width }};
{% if not whole_blocks %}
                if (column + {{ width }} <= right)
{% endif %}
                {{ out.store("sums[r][v]", "batch", "row", "column", width=width) }}
            }
{% if ragged %}
#pragma unroll 1
            for (int column = right & -{{ width }}; column < min(right, block + {{ block.columns }}); ++column)
                {{ out.store("((float*)sums[r])[column - block]", "batch", "row", "column") }}
{% endif %}
        }
    }
}
