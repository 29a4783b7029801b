{% from "softmax_weight.cl" import weight_of %}
{% from "items.cl" import each with context %}
{% from "attention/rows.cl" import average, shift with context %}
{% set real, values, count = vector(1), vector(lanes), problem.width // lanes %}
{% call each() %}
    const int batch = {{ grid[0] }}, query = {{ grid[1] }};
    {{ values }} sums[{{ count }}];
    for (int d = 0; d < {{ count }}; ++d) sums[d] = 0;
    {{ real }} top = -INFINITY, total = 0;
    for (int key = 0, end = {{ keys_end("batch", "query", "query") }}; key < end; ++key) {
        {{ values }} dot{{ lanes }} = 0;
        for (int d = 0; d < {{ problem.depth }}; d += {{ lanes }})
            dot{{ lanes }} = fma({{ q.load("batch", "query", "d", width=lanes) }}, {{ k.load("batch", "key", "d", width=lanes) }}, dot{{ lanes }});
{% for half in (8, 4, 2, 1) if half < lanes %}
        const {{ vector(half) }} dot{{ half }} = dot{{ 2 * half }}.lo + dot{{ 2 * half }}.hi;
{% endfor %}
        const {{ real }} score = {{ score("dot1", "batch", "query", "key") }};
        if (score > top) {
            const {{ real }} fade = {{ weight_of("top - score", real) }};
            for (int d = 0; d < {{ count }}; ++d) sums[d] *= fade;
            total *= fade;
            top = score;
        }
        const {{ real }} weight = {{ weight_of("score - " ~ shift("top", real), real) }};
        total += weight;
        for (int d = 0; d < {{ count }}; ++d)
            sums[d] = fma(({{ values }})weight, {{ v.load("batch", "key", "d * %d" % lanes, width=lanes) }}, sums[d]);
    }
    for (int d = 0; d < {{ count }}; ++d)
        {{ out.store(average("sums[d]", "total", values), "batch", "query", "d * %d" % lanes, width=lanes) }}
{% endcall %}
