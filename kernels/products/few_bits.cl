{# A word holds the codes of one column for several terms, and a vector of words those of several
   columns. A block's terms are summed before they meet its scale. #}
{% set panel, fields = vectors | length * width, 32 // op.bits %}
{% set floats, words = "float%d" % width, "uint%d" % width %}
{% set zeros = per_block | length > 1 %}
{% set row_count, columns, depth = code.number(problem.rows), code.number(problem.columns), code.number(problem.channels) %}
for (int left = tile * {{ tile_columns }}; left < min((tile + 1) * {{ tile_columns }}, {{ columns }}); left += {{ panel }})
for (int first = 0; first < {{ row_count }}; first += {{ rows | length }}) {
    const global {{ words }}* next = (const global {{ words }}*)({{ codes.pointer }} + {{ codes.offset("left / %d" % panel, 0) }});
{% for access in per_block %}
    const global {{ floats }}* each{{ loop.index0 }} = (const global {{ floats }}*)({{ access.pointer }} + {{ access.offset("left / %d" % panel, 0) }});
{% endfor %}
    {{ floats }} totals[{{ rows | length }}][{{ vectors | length }}] = {0};
{% for r in rows %}
    const global float* run{{ r }} = {{ source.pointer }} + {{ source.offset(0, "min(first + %d, %s - 1)" % (r, row_count), 0) }};
{% endfor %}
    for (long k = 0, block = 0; k < {{ depth }}; block += {{ vectors | length }}) {
{% for v in vectors %}
        {{ floats }} {% for r in rows %}sum{{ r }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
#pragma unroll 1
        for (const long end = k + {{ op.block }}; k < end; k += {{ fields }}, next += {{ vectors | length }}) {
{% for at in range(0, 4 * panel, 64) if device.prefetch %}
            __builtin_prefetch((const global char*)next + {{ 2048 + at }}, 0, 3);
{% endfor %}
{% for field in range(fields) %}
{# A code is masked where it lies, which saves a shift. Only the last would meet the sign. #}
{% set last, place = loop.last, 2 ** (field * op.bits) %}
{% for v in vectors %}
            {
                const {{ floats }} code = convert_{{ floats }}(as_int{{ width }}(next[{{ v }}] {{ ">> %d" % (32 - op.bits) if last else "& %du" % (place * (2 ** op.bits - 1)) }}));
                const {{ floats }} weight = fma(code, 1.0f / {{ 1 if last else place }}, -{{ "each1[block + %d]" % v if zeros else "%d.0f" % 2 ** (op.bits - 1) }});
{% for r in rows %}
                sum{{ r }}_{{ v }} = fma(({{ floats }})run{{ r }}[k + {{ field }}], weight, sum{{ r }}_{{ v }});
{% endfor %}
            }
{% endfor %}
{% endfor %}
        }
{% for r in rows %}
{% for v in vectors %}
        totals[{{ r }}][{{ v }}] = fma(sum{{ r }}_{{ v }}, each0[block + {{ v }}], totals[{{ r }}][{{ v }}]);
{% endfor %}
{% endfor %}
    }
#pragma unroll 1
    for (int r = 0; r < min({{ rows | length }}, {{ row_count }} - first); ++r) {
        const int row = first + r, right = min(left + {{ panel }}, {{ columns }});
#pragma unroll 1
        for (int column = left; column + {{ width }} <= right; column += {{ width }})
            {{ out.store("totals[r][(column - left) / %d]" % width, 0, "row", "column", width=width) }}
{% if ragged %}
#pragma unroll 1
        for (int column = right & -{{ width }}; column < right; ++column)
            {{ out.store("((float*)totals[r])[column - left]", 0, "row", "column") }}
{% endif %}
    }
}
