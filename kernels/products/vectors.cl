{% from "products/gather.cl" import each_tap, inside, locate with context %}
{% from "products/registers.cl" import add_products, clear_sums, finish_sums, spill_sums, vector with context %}
{% set width, line = block.width, block.panels * block.vectors %}
const int batch = {{ place[0] }}, top = {{ place[1] }} * {{ tile_rows }}, left = {{ place[2] }} * {{ tile_columns }};
const int bottom = min(top + {{ tile_rows }}, {{ code.number(problem.rows) }});
const int right = min(left + {{ tile_columns }}, {{ code.number(problem.columns) }});
{% if pace %}
// The next tile's weights follow this one's, and arrive from memory while it is computed.
const global char* ahead = (const global char*)({{ weights.pointer }}
    + {{ weights.offset("batch", "(right + %d) / %d" % (block.panel - 1, block.panel), 0, 0) }});
{% endif %}

for (int first = top; first < bottom; first += {{ block.rows }}) {
    // A row past the end repeats the last one.
{% for r in range(block.rows) %}
    const int row{{ r }} = min(first + {{ r }}, bottom - 1);
    {{ locate(r, "row%d" % r) }}
{% endfor %}
{% if pace %}
    // Or else it is the rows after next.
    if ({{ by_rows }}) ahead = (const global char*)({{ source.pointer }} + corner0 + {{ 2 * block.rows }} * {{ code.number(problem.channels) }});
{% endif %}
    for (int block = left; block < right; block += {{ block.columns }}) {
{% for p in range(block.panels) %}
        const global {{ weights.stored_type }}* panel{{ p }} = {{ weights.pointer }}
            + {{ weights.offset("batch", "min(block + %d, right - 1) / %d" % (p * block.panel, block.panel), 0, 0) }};
{% endfor %}
        {{ clear_sums() }}
{% call each_tap() %}
{% if zeros %}
        // With a long dilation or a small image, many taps lie in the padding for the whole block.
        if (!({% for r in range(block.rows) %}{{ inside(r) }}{{ "" if loop.last else " | " }}{% endfor %})) {
{% for p in range(block.panels) %}
            panel{{ p }} += {{ code.number(problem.channels, "length") }} * {{ block.panel }};
{% endfor %}
            continue;
        }
{% endif %}
{% for r in range(block.rows) %}
        const global {{ source.stored_type }}* run{{ r }} = {% if zeros %}!{{ inside(r) }} ? {{ zeros.pointer }} : {% endif %}{{ source.pointer }} + (corner{{ r }} + shift);
{% endfor %}
{% if streams %}
        // What the epilogue touches arrives from memory while the block is summed. It is asked for
        // row by row, since a core stalls when too many lines are on their way.
{% set length = code.number(problem.channels, "length") %}
#pragma unroll 1
        for (long r = 0, k = 0; r < {{ block.rows }}; ++r) {
{% for access in streams %}
{% for column in range(0, block.columns, 16) %}
            __builtin_prefetch({{ access.pointer }} + {{ access.offset("batch", "first + r", "(long)block + %d" % column) }}, {{ (access is sameas out.target) | int }}, 3);
{% endfor %}
{% endfor %}
            const long stop = min(k + {{ code.number(((problem.channels - 1) // (block.rows * block.terms) + 1) * block.terms) }}, (long){{ length }});
            {{ add_products("stop", source.view.strides[-1], pace, resumed=true) }}
        }
{% else %}
        {{ add_products(problem.channels, source.view.strides[-1], pace) }}
{% endif %}
{% endcall %}
        {{ finish_sums() }}

{% if unrolled %}
{% for v in range(line) %}
{% if v and not whole_blocks %}
        if (block + {{ v * width }} >= right) continue;
{% endif %}
{% for r in range(block.rows) %}
        {{ out.store("sum%d_%d_%d" % (r, v // block.vectors, v % block.vectors), "batch", "row%d" % r, "block + %d" % (v * width), width=width) }}
{% endfor %}
{% endfor %}
{% else %}
        // Through an array, so that the epilogue is compiled for one row only.
        {{ vector }} sums[{{ block.rows }}][{{ line }}];
        {{ spill_sums("sums[%d][%d]") }}
{% set scattered = not out.target.contiguous(width) %}
{% if scattered %}
        {{ out.target.type }}{{ width }} made[{{ block.rows }}][{{ line }}];
{% endif %}
#pragma unroll 1
        for (int r = 0; r < min({{ block.rows }}, bottom - first); ++r) {
            const int row = first + r;
#pragma unroll {{ block.vectors }}
            for (int v = 0; v < {{ line }}; ++v) {
                const int column = block + v * {{ width }};
{% if not whole_blocks %}
                if (column + {{ width }} <= right)
{% endif %}
{% if scattered %}
{% set statements, last = out.evaluate("", "sums[r][v]", width) %}
                {
                    {{ out.fetch("", "batch", "row", "column", width=width) }}
                    {{ statements }}
                    made[r][v] = convert_{{ out.target.type }}{{ width }}({{ last }});
                }
{% else %}
                {{ out.store("sums[r][v]", "batch", "row", "column", width=width) }}
{% endif %}
            }
{% if ragged %}
#pragma unroll 1
            for (int column = right & -{{ width }}; column < min(right, block + {{ block.columns }}); ++column)
                {{ out.store("((float*)sums[r])[column - block]", "batch", "row", "column") }}
{% endif %}
        }
{% if scattered %}
        // Columns lie far apart, and would push each other out of the cache from row to row.
#pragma unroll 1
        for (int column = block; column < min(right & -{{ width }}, block + {{ block.columns }}); ++column) {
{% for r in range(block.rows) %}
            const {{ out.target.type }} cell{{ r }} = (({{ out.target.type }}*)made[row{{ r }} - first])[column - block];
            {{ out.target.store("cell%d" % r, "batch", "row%d" % r, "column") }}
{% endfor %}
        }
{% endif %}
{% endif %}
    }
}
