{% from "softmax_weight.cl" import weight_of %}
{% from "attention/rows.cl" import average, shift with context %}
{% set lanes, count, block = variant.lanes, variant.vectors, variant.block %}
{% set vector, tall = "float" ~ lanes, lanes * count %}
{% set vectors, members = range(count), range(block) %}
{% set columns = (problem.width + block - 1) // block * block %}
const int batch = {{ grid[0] }}, first = {{ grid[1] }} * {{ tall }};
const int last = min(first + {{ tall }}, {{ problem.queries }}) - 1;
const int end = {{ keys_end("batch", "first", "last") }};

// All transposed, with the queries innermost. Those past the end repeat the last one.
{{ vector }} queries[{{ problem.depth }}][{{ count }}], scores[{{ span }}][{{ count }}], sums[{{ columns }}][{{ count }}];
{{ vector }} top[{{ count }}], total[{{ count }}], fade[{{ count }}];
for (int i = 0; i < {{ tall }}; ++i)
    for (int d = 0; d < {{ problem.depth }}; ++d)
        ((float*)queries[d])[i] = {{ q.load("batch", "min(first + i, last)", "d") }};
for (int v = 0; v < {{ count }}; ++v) {
    top[v] = -INFINITY;
    total[v] = 0;
    for (int d = 0; d < {{ columns }}; ++d) sums[d][v] = 0;
}

for (int start = 0; start < end; start += {{ span }}) {
    const int keys = min({{ span }}, end - start);
    for (int j = 0; j < keys; j += {{ block }}) {
{% for m in members %}
        const global float* key{{ m }} = {{ k.pointer }} + {{ k.offset("batch", "min(start + j + %d, end - 1)" % m, 0) }};
        {{ vector }} {% for v in vectors %}dot{{ m }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
#pragma unroll 2
        for (long d = 0; d < {{ problem.depth }}; ++d) {
{% for m in members %}
            const {{ vector }} cell{{ m }} = key{{ m }}[d * {{ code.number(k.view.strides[-1]) }}];
{% for v in vectors %}
            dot{{ m }}_{{ v }} = fma(cell{{ m }}, queries[d][{{ v }}], dot{{ m }}_{{ v }});
{% endfor %}
{% endfor %}
        }
{% for m in members %}
        {% for v in vectors %}scores[j + {{ m }}][{{ v }}] = dot{{ m }}_{{ v }}; {% endfor %}

{% endfor %}
    }

#pragma unroll 1
    for (int v = 0; v < {{ count }}; ++v) {
{% for lane in range(lanes) %}
        const int query{{ lane }} = min(first + v * {{ lanes }} + {{ lane }}, last);
{% endfor %}
        {{ vector }} highest = top[v], weights = 0;
        for (int j = 0; j < keys; ++j) {
            const {{ vector }} score = {{ score("scores[j][v]", "batch", names("query", range(lanes)), "start + j") }};
            scores[j][v] = score;
            highest = score > highest ? score : highest;
        }
        const {{ vector }} base = {{ shift("highest", vector) }};
        for (int j = 0; j < keys; ++j) weights += scores[j][v] = {{ weight_of("scores[j][v] - base", vector) }};
        fade[v] = {{ weight_of("top[v] - base", vector) }};
        total[v] = total[v] * fade[v] + weights;
        top[v] = highest;
    }

#pragma unroll 1
    for (int d = 0; d < {{ problem.width }}; d += {{ block }}) {
{% for m in members %}
        const long column{{ m }} = {{ "(long)d + %d" % m if columns == problem.width else "min(d + %d, %d)" % (m, problem.width - 1) }};
        {{ vector }} {% for n in vectors %}sum{{ m }}_{{ n }} = sums[d + {{ m }}][{{ n }}] * fade[{{ n }}]{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
        const global float* value = {{ v.pointer }} + {{ v.offset("batch", "start", 0) }};
#pragma unroll 2
        for (int j = 0; j < keys; ++j, value += {{ v.view.strides[-2] }}) {
{% for m in members %}
            const {{ vector }} cell{{ m }} = value[column{{ m }} * {{ code.number(v.view.strides[-1]) }}];
{% for n in vectors %}
            sum{{ m }}_{{ n }} = fma(cell{{ m }}, scores[j][{{ n }}], sum{{ m }}_{{ n }});
{% endfor %}
{% endfor %}
        }
{% for m in members %}
        {% for n in vectors %}sums[d + {{ m }}][{{ n }}] = sum{{ m }}_{{ n }}; {% endfor %}

{% endfor %}
    }
}

for (int v = 0; v < {{ count }}; ++v)
    for (int d = 0; d < {{ problem.width }}; ++d) sums[d][v] = {{ average("sums[d][v]", "total[v]", vector) }};
for (int i = 0; i <= last - first; ++i)
#pragma unroll 1
    for (int d = 0; d < {{ problem.width }}; d += {{ run }}) {
        const float{{ run if run > 1 else "" }} row = (float{{ run if run > 1 else "" }})(
            {%- for n in range(run) %}((float*)sums[d + {{ n }}])[i]{{ "" if loop.last else ", " }}{% endfor %});
        {{ out.store("row", "batch", "first + i", "d", width=run) }}
    }
