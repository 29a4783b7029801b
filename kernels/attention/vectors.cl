{% from "softmax_weight.cl" import weight_of %}
{% from "attention/rows.cl" import average, shift with context %}
{% set lanes, count, block = variant.lanes, variant.vectors, variant.block %}
{% set vector, tall = "float" ~ lanes, lanes * count %}
{% set vectors, members = range(count), range(block) %}
{% set columns = (problem.width + block - 1) // block * block %}
{# Makes the `lanes` vectors of `square` of its columns. Each round deals their elements out. #}
{% macro transpose() %}
{% for _ in range(lanes.bit_length() - 1) %}
{
{% for n in range(lanes // 2) %}
    const {{ vector }} a{{ n }} = square[{{ 2 * n }}], b{{ n }} = square[{{ 2 * n + 1 }}];
{% endfor %}
{% for n in range(lanes // 2) %}
    square[{{ n }}] = ({{ vector }})(a{{ n }}.even, b{{ n }}.even), square[{{ n + lanes // 2 }}] = ({{ vector }})(a{{ n }}.odd, b{{ n }}.odd);
{% endfor %}
}
{% endfor %}
{% endmacro %}
{# Rows far apart would compete for a few of the cache's sets, and halves are slow one by one. #}
{% macro stage(source, extent) %}
{% set whole = extent // lanes * lanes %}
for (int j = 0; j < keys; ++j) {
#pragma unroll
    for (int d = 0; d < {{ whole }}; d += {{ lanes }}) *({{ vector }}*)&staged[j][d] = {{ source.load("batch", "start + j", "d", width=lanes) }};
    for (int d = {{ whole }}; d < {{ extent }}; ++d) staged[j][d] = {{ source.load("batch", "start + j", "d") }};
}
{% endmacro %}
{# Adds each member's `cell` times a row of `rows` to its registers, and stores them in `target`. #}
{% macro multiply(register, index, end, cell, rows, target) %}
#pragma unroll 2
for (long {{ index }} = 0; {{ index }} < {{ end }}; ++{{ index }}) {
{% for m in members %}
    const {{ vector }} cell{{ m }} = {{ cell % m }};
{% for n in vectors %}
    {{ register }}{{ m }}_{{ n }} = fma(cell{{ m }}, {{ rows }}[{{ index }}][{{ n }}], {{ register }}{{ m }}_{{ n }});
{% endfor %}
{% endfor %}
}
{% for m in members %}
{% for n in vectors %}
{{ target % m }}[{{ n }}] = {{ register }}{{ m }}_{{ n }};
{% endfor %}
{% endfor %}
{% endmacro %}
const int batch = {{ grid[0] }}, first = {{ grid[1] }} * {{ tall }};
const int last = min(first + {{ tall }}, {{ problem.queries }}) - 1;
const int end = {{ keys_end("batch", "first", "last") }};

// All transposed, with the queries innermost. Those past the end repeat the last one.
{{ vector }} queries[{{ problem.depth }}][{{ count }}], scores[{{ span }}][{{ count }}], sums[{{ columns }}][{{ count }}];
{{ vector }} top[{{ count }}], total[{{ count }}], fade[{{ count }}];
// Holds a span's keys, and then its values.
float staged[{{ span }}][{{ -(-([problem.depth, problem.width] | max) // lanes) * lanes }}] __attribute__((aligned(64)));
{% set squares = problem.depth // lanes * lanes %}
#pragma unroll 1
for (int v = 0; v < {{ count }}; ++v)
#pragma unroll 1
    for (int d = 0; d < {{ squares }}; d += {{ lanes }}) {
        {{ vector }} square[{{ lanes }}];
#pragma unroll
        for (int i = 0; i < {{ lanes }}; ++i)
            square[i] = {{ q.load("batch", "min(first + v * %d + i, last)" % lanes, "d", width=lanes) }};
        {{ transpose() }}
#pragma unroll
        for (int i = 0; i < {{ lanes }}; ++i) queries[d + i][v] = square[i];
    }
for (int i = 0; i < {{ tall }}; ++i)
    for (int d = {{ squares }}; d < {{ problem.depth }}; ++d)
        ((float*)queries[d])[i] = {{ q.load("batch", "min(first + i, last)", "d") }};
for (int v = 0; v < {{ count }}; ++v) {
    top[v] = -INFINITY;
    total[v] = 0;
    for (int d = 0; d < {{ columns }}; ++d) sums[d][v] = 0;
}

for (int start = 0; start < end; start += {{ span }}) {
    const int keys = min({{ span }}, end - start);
    {{ stage(k, problem.depth) }}
    for (int j = keys; j % {{ block }}; ++j)
        for (int d = 0; d < {{ problem.depth }}; ++d) staged[j][d] = 0;
    for (long j = 0; j < keys; j += {{ block }}) {
{% for m in members %}
        {{ vector }} {% for v in vectors %}dot{{ m }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
        {{ multiply("dot", "d", problem.depth, "staged[j + %d][d]", "queries", "scores[j + %d]") }}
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

    {{ stage(v, problem.width) }}
#pragma unroll 1
    for (long d = 0; d < {{ problem.width }}; d += {{ block }}) {
{% for m in members %}
        const long column{{ m }} = {{ "d + %d" % m if columns == problem.width else "min(d + %d, %dL)" % (m, problem.width - 1) }};
        {{ vector }} {% for n in vectors %}sum{{ m }}_{{ n }} = sums[d + {{ m }}][{{ n }}] * fade[{{ n }}]{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
        {{ multiply("sum", "j", "keys", "staged[j][column%d]", "scores", "sums[d + %d]") }}
    }
}

for (int v = 0; v < {{ count }}; ++v)
    for (int d = 0; d < {{ problem.width }}; ++d) sums[d][v] = {{ average("sums[d][v]", "total[v]", vector) }};
{% set squares = problem.width // lanes * lanes %}
#pragma unroll 1
for (int v = 0; v < {{ count }}; ++v)
#pragma unroll 1
    for (int d = 0; d < {{ squares }}; d += {{ lanes }}) {
        {{ vector }} square[{{ lanes }}];
#pragma unroll
        for (int i = 0; i < {{ lanes }}; ++i) square[i] = sums[d + i][v];
        {{ transpose() }}
#pragma unroll
        for (int i = 0; i < {{ lanes }}; ++i) sums[d + i][v] = square[i];
#pragma unroll 1
        for (int i = 0, query = first + v * {{ lanes }}; i < {{ lanes }} && query <= last; ++i, ++query)
            {{ out.store("sums[d + i][v]", "batch", "query", "d", width=lanes) }}
    }
{% if squares < problem.width %}
for (int i = 0; i <= last - first; ++i)
    for (int d = {{ squares }}; d < {{ problem.width }}; ++d) {{ out.store("((float*)sums[d])[i]", "batch", "first + i", "d") }}
{% endif %}
