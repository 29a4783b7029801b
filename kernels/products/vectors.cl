{% from "products/gather.cl" import each_tap, inside, locate with context %}
{% set window, width = problem.window, variant.width %}
{% set rows, panels, vectors = range(variant.rows), range(variant.panels), range(variant.vectors) %}
{% set vector = "float" ~ width %}
const int inner = (uint)tile % {{ counts[1] }}, outer = (uint)tile / {{ counts[1] }} % {{ counts[0] }};
const int batch = (uint)tile / {{ counts[1] }} / {{ counts[0] }};
const int top = {{ "outer" if by_rows else "inner" }} * {{ tile_rows }};
const int left = {{ "inner" if by_rows else "outer" }} * {{ tile_columns }};
const int bottom = min(top + {{ tile_rows }}, {{ problem.rows }});
const int right = min(left + {{ tile_columns }}, {{ problem.columns }});

for (int first = top; first < bottom; first += {{ variant.rows }}) {
    // A row past the end repeats the last one, and is not stored.
{% for r in rows %}
    {{ locate(r, "min(first + %d, bottom - 1)" % r) }}
{% endfor %}
    for (int block = left; block < right; block += {{ variant.columns }}) {
{% for p in panels %}
        const global {{ vector }}* panel{{ p }} = (const global {{ vector }}*)({{ weights.pointer }}
            + {{ weights.offset("batch", "min(block + %d, right - 1) / %d" % (p * variant.panel, variant.panel), 0, 0) }});
{% for r in rows %}
        {{ vector }} {% for v in vectors %}sum{{ r }}_{{ p }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endfor %}
{% call each_tap() %}
{% for r in rows %}
            const global float* run{{ r }} = {% if zeros %}!{{ inside(r) }} ? {{ zeros.pointer }} : {% endif %}{{ source.pointer }} + (corner{{ r }} + shift);
{% endfor %}
#pragma unroll 2
            for (long k = 0; k < {{ problem.channels }}; ++k) {
{% for p in panels %}
{% for v in vectors %}
                const {{ vector }} weight{{ p }}_{{ v }} = panel{{ p }}[{{ v }}];
{% endfor %}
                panel{{ p }} += {{ variant.vectors }};
{% endfor %}
{% for r in rows %}
                const {{ vector }} cell{{ r }} = run{{ r }}[k * {{ code.number(source.view.strides[-1]) }}];
{% for p in panels %}
{% for v in vectors %}
                sum{{ r }}_{{ p }}_{{ v }} = fma(cell{{ r }}, weight{{ p }}_{{ v }}, sum{{ r }}_{{ p }}_{{ v }});
{% endfor %}
{% endfor %}
{% endfor %}
            }
{% endcall %}

        // Through an array, so that the epilogue is compiled for one row only.
        {{ vector }} sums[{{ variant.rows }}][{{ variant.panels * variant.vectors }}];
{% for r in rows %}
{% for p in panels %}
{% for v in vectors %}
        sums[{{ r }}][{{ p * variant.vectors + v }}] = sum{{ r }}_{{ p }}_{{ v }};
{% endfor %}
{% endfor %}
{% endfor %}
#pragma unroll 1
        for (int r = 0; r < min({{ variant.rows }}, bottom - first); ++r) {
            const int row = first + r;
#pragma unroll {{ variant.vectors }}
            for (int v = 0; v < {{ variant.panels * variant.vectors }}; ++v) {
                const int column = block + v * {{ width }};
{% if not whole_blocks %}
                if (column + {{ width }} <= right)
{% endif %}
                {{ out.store("sums[r][v]", "batch", "row", "column", width=width) }}
            }
{% if ragged %}
#pragma unroll 1
            for (int column = right & -{{ width }}; column < min(right, block + {{ variant.columns }}); ++column)
                {{ out.store("((float*)sums[r])[column - block]", "batch", "row", "column") }}
{% endif %}
        }
    }
}
