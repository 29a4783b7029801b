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
{% for r in rows %}
    // A row past the end repeats the last one, and is not stored.
    const int row{{ r }} = min(first + {{ r }}, bottom - 1);
{% set place = code.unravel("row%d" % r, problem.row_shape) %}
{% for axis in window %}
    const int start{{ r }}_{{ loop.index0 }} = {{ place[loop.index] }} * {{ axis.stride }} - {{ code.number(axis.before) }};
{% endfor %}
    const int corner{{ r }} = {{ source.offset("batch", place[0], *(names("start%d_" % r, window) + [0])) }};
{% endfor %}
    for (int block = left; block < right; block += {{ variant.columns }}) {
{% for p in panels %}
        const global {{ vector }}* panel{{ p }} = (const global {{ vector }}*)({{ weights.pointer }}
            + {{ weights.offset("batch", "min(block + %d, right - 1) / %d" % (p * variant.panel, variant.panel), 0, 0) }});
{% for r in rows %}
        {{ vector }} {% for v in vectors %}sum{{ r }}_{{ p }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endfor %}
{% for axis in window %}
#pragma unroll 1
        for (int t{{ loop.index0 }} = 0; t{{ loop.index0 }} < {{ axis.taps * axis.dilation }}; t{{ loop.index0 }} += {{ axis.dilation }})
{% endfor %}
        {
            const int shift = {{ source.offset(0, 0, *(names("t", window) + [0])) }};
{% for r in rows %}
            const global float* run{{ r }} =
{% for axis in window %}
{% if axis.padded %}
                (uint)(start{{ r }}_{{ loop.index0 }} + t{{ loop.index0 }}) >= {{ axis.extent }} ? {{ zeros.pointer }} :
{% endif %}
{% endfor %}
                {{ source.pointer }} + (corner{{ r }} + shift);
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
        }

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
