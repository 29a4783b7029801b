{# Writes `sums`, vectors of four columns, each at a (row, column) of `places`. They may lie
   outside the result. Import it with context: it needs `problem`, `out`, `ragged` and `part`. #}
{% macro store_quads(sums, places) %}
{% if ragged %}
{
    const float4 quads[] = { {{ sums | join(", ") }} };
{% for row, column in places %}
#pragma unroll 1
    for (int lane = 0; lane < 4; ++lane) {
        const int row = {{ row }}, column = {{ column }} + lane;
        const float4 quad = quads[{{ loop.index0 }}];
        if (row < {{ problem.rows }} && column < {{ problem.columns }})
            {{ out.store("lane < 2 ? (lane ? quad.y : quad.x) : (lane == 2 ? quad.z : quad.w)", "part", "row", "column") }}
    }
{% endfor %}
}
{% else %}
{% for some in range(sums | length) | batch(4) %}
{
    // Operands are loaded ahead of the branches, so that their latencies overlap.
{% for n in some %}
    const int row_{{ n }} = {{ places[n][0] }}, column_{{ n }} = {{ places[n][1] }};
    {{ out.fetch(n | string, "part", "min(row_%d, %s - 1)" % (n, code.number(problem.rows)), "min(column_%d, %s - 4)" % (n, code.number(problem.columns)), width=4) }}
{% endfor %}
{% for n in some %}
    if (row_{{ n }} < {{ problem.rows }} && column_{{ n }} < {{ problem.columns }})
        {{ out.finish(n | string, sums[n], "part", "row_%d" % n, "column_%d" % n, width=4) }}
{% endfor %}
}
{% endfor %}
{% endif %}
{% endmacro %}
