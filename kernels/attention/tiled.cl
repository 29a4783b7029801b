{% from "softmax_weight.cl" import weight_of %}
{% from "attention/rows.cl" import average, shift with context %}
{% set across, rows, columns = variant.across, variant.rows, variant.columns %}
{% set depth_pitch, width_pitch, weight_pitch = variant.pitches(problem) %}
{% set fours = (problem.width + 3) // 4 %}
{% set chunks = (fours + across - 1) // across %}
{% macro unrolled(name, count) %}
#pragma unroll
for (int {{ name }} = 0; {{ name }} < {{ count }}; ++{{ name }})
{% endmacro %}
{# Rows of `source` from `first` on, in two halves so that the loads are in flight meanwhile.
   Whatever lies past `end` or past `extent` is zero. #}
{% macro fetch(name, source, first, end, count, extent) %}
{% set pieces = (extent + 3) // 4 %}
float4 {{ name }}[{{ (count * pieces + threads - 1) // threads }}];
{{ unrolled("n", (count * pieces + threads - 1) // threads) }} {
    const int cell = thread + n * {{ threads }}, at = {{ first }} + cell / {{ pieces }}, d = cell % {{ pieces }} * 4;
    {{ name }}[n] = 0;
    if (cell < {{ count * pieces }} && at < {{ end }}) {
{% if extent % 4 %}
{% for lane in range(4) %}
        if (d + {{ lane }} < {{ extent }}) {{ name }}[n].s{{ lane }} = {{ source.load("batch", "at", "d + %d" % lane) }};
{% endfor %}
{% else %}
        {{ name }}[n] = {{ source.load("batch", "at", "d", width=4) }};
{% endif %}
    }
}
{% endmacro %}
{% macro stage(name, target, pitch, count, extent) %}
{% set pieces = (extent + 3) // 4 %}
{{ unrolled("n", (count * pieces + threads - 1) // threads) }} {
    const int cell = thread + n * {{ threads }};
    if (cell < {{ count * pieces }}) {{ target }}[cell / {{ pieces }} * {{ pitch }} + cell % {{ pieces }}] = {{ name }}[n];
}
{% endmacro %}
local float4* queries = (local float4*)scratch;
local float4* weights = queries + {{ variant.queries * depth_pitch }};
local float4* shares = weights + {{ variant.queries * weight_pitch }};
// Holds a round's keys, and then its values.
local float4* staged = shares + {{ variant.queries * across // 4 }};
const int batch = {{ grid[0] }}, first = {{ grid[1] }} * {{ variant.queries }};
const int last = min(first + {{ variant.queries }}, {{ problem.queries }}) - 1;
const int end = {{ keys_end("batch", "first", "last") }};
const int x = (uint)thread % {{ across }}, y = (uint)thread / {{ across }};

float top[{{ rows }}], total[{{ rows }}];
float4 sums[{{ rows }}][{{ chunks }}];
{{ unrolled("r", rows) }} {
    top[r] = -INFINITY;
    total[r] = 0;
{{ unrolled("c", chunks) }} sums[r][c] = 0;
}
{{ fetch("own", q, "first", "last + 1", variant.queries, problem.depth) }}
{{ stage("own", "queries", depth_pitch, variant.queries, problem.depth) }}

for (int start = 0; start < end; start += {{ variant.keys }}) {
{{ fetch("keys", k, "start", "end", variant.keys, problem.depth) }}
{{ fetch("values", v, "start", "end", variant.keys, problem.width) }}
    barrier(CLK_LOCAL_MEM_FENCE);
{{ stage("keys", "staged", depth_pitch, variant.keys, problem.depth) }}
    barrier(CLK_LOCAL_MEM_FENCE);

    float scores[{{ rows }}][{{ columns }}];
{{ unrolled("r", rows) }}
{{ unrolled("c", columns) }} scores[r][c] = 0;
#pragma unroll 4
    for (int d = 0; d < {{ (problem.depth + 3) // 4 }}; ++d)
{{ unrolled("c", columns) }} {
        const float4 b = staged[(x + c * {{ across }}) * {{ depth_pitch }} + d];
{{ unrolled("r", rows) }} {
            const float4 a = queries[(y + r * {{ variant.down }}) * {{ depth_pitch }} + d];
            scores[r][c] = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, scores[r][c]))));
        }
    }
{{ unrolled("r", rows) }} {
        const int query = min(first + y + r * {{ variant.down }}, last);
        float highest = top[r];
{{ unrolled("c", columns) }} {
            const int key = start + x + c * {{ across }};
            scores[r][c] = key < end ? {{ score("scores[r][c]", "batch", "query", "key") }} : -INFINITY;
            highest = fmax(highest, scores[r][c]);
        }
        ((local float*)shares)[thread + r * {{ threads }}] = highest;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

{{ stage("values", "staged", width_pitch, variant.keys, problem.width) }}
{{ unrolled("r", rows) }} {
        const int row = y + r * {{ variant.down }};
        float4 highs = -INFINITY;
{{ unrolled("n", across // 4) }} highs = fmax(highs, shares[row * {{ across // 4 }} + n]);
        const float highest = fmax(fmax(highs.x, highs.y), fmax(highs.z, highs.w));
        const float base = {{ shift("highest", "float") }}, fade = {{ weight_of("top[r] - base", "float") }};
        top[r] = highest;
        total[r] *= fade;
{{ unrolled("c", chunks) }} sums[r][c] *= fade;
{{ unrolled("c", columns) }} {
            const float weight = {{ weight_of("scores[r][c] - base", "float") }};
            total[r] += weight;
            ((local float*)(weights + row * {{ weight_pitch }}))[x + c * {{ across }}] = weight;
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);

#pragma unroll 2
    for (int j = 0; j < {{ variant.keys // 4 }}; ++j)
{{ unrolled("c", chunks) }} {
        const local float4* value = staged + j * {{ 4 * width_pitch }} + min(x + c * {{ across }}, {{ fours - 1 }});
{{ unrolled("r", rows) }} {
            const float4 weight = weights[(y + r * {{ variant.down }}) * {{ weight_pitch }} + j];
{% for lane in range(4) %}
            sums[r][c] = fma((float4)weight.s{{ lane }}, value[{{ lane * width_pitch }}], sums[r][c]);
{% endfor %}
        }
    }
}

// Each work-item has only summed the weights of its own keys.
{{ unrolled("r", rows) }} ((local float*)shares)[thread + r * {{ threads }}] = total[r];
barrier(CLK_LOCAL_MEM_FENCE);
{{ unrolled("r", rows) }} {
    const int row = y + r * {{ variant.down }}, query = first + row;
    float4 parts = 0;
{{ unrolled("n", across // 4) }} parts += shares[row * {{ across // 4 }} + n];
    const float weight = parts.x + parts.y + parts.z + parts.w;
{{ unrolled("c", chunks) }} {
        const int d = (x + c * {{ across }}) * 4;
        const float4 result = {{ average("sums[r][c]", "weight", "float4") }};
{% if problem.width % 4 %}
{% for lane in range(4) %}
        if (query <= last && d + {{ lane }} < {{ problem.width }}) {{ out.store("result.s%d" % lane, "batch", "query", "d + %d" % lane) }}
{% endfor %}
{% else %}
        if (query <= last && d < {{ problem.width }}) {{ out.store("result", "batch", "query", "d", width=4) }}
{% endif %}
    }
}
