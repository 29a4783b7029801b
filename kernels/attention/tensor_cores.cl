{# Each warp has 16 queries and a share of each round's keys, and keeps a running softmax of them.
   A row in local memory is an odd number of 16-byte chunks long, so ldmatrix meets no bank conflict. #}
{% from "attention/rows.cl" import average, shift with context %}
{% set v_ = variant %}
{% set chunk = 8 if problem.half else 4 %}
{% set depth_steps = depth_pitch // 32 %}
{% set key_blocks, width_blocks = v_.warp_keys // 8, (width_pitch - 16) * chunk // 128 %}
{% set round_bytes = v_.keys * (depth_pitch + width_pitch) %}
{% macro unrolled(name, count) %}
#pragma unroll
for (int {{ name }} = 0; {{ name }} < {{ count }}; ++{{ name }})
{% endmacro %}
{# Whatever lies past `end` or past `extent` is zero. #}
{% macro stage(target, source, first, end, count, extent, pitch) %}
{% set pieces = pitch // 16 - 1 %}
{{ unrolled("n", (count * pieces + threads - 1) // threads) }} {
    const uint cell = thread + n * {{ threads }};
    const int at = {{ first }} + cell / {{ pieces }}, d = cell % {{ pieces }} * {{ chunk }};
    local uchar* place = {{ target }} + cell / {{ pieces }} * {{ pitch }} + cell % {{ pieces }} * 16;
    if (cell >= {{ count * pieces }}) break;
{% if in_chunks(source.view) %}
    copy_start(place, {{ source.pointer }} + ({{ source.offset("batch", "at", "d") }}), at < {{ end }} && d < {{ extent }} ? 16 : 0);
{% else %}
{% if extent % chunk %}
    const float{{ chunk }} cells = (float{{ chunk }})({% for e in range(chunk) %}at < {{ end }} && d + {{ e }} < {{ extent }} ? {{ source.load("batch", "at", "d + %d" % e) }} : 0{{ "" if loop.last else ", " }}{% endfor %});
{% else %}
    const float{{ chunk }} cells = at < {{ end }} && d < {{ extent }} ? {{ source.load("batch", "at", "d", width=chunk) }} : 0;
{% endif %}
    *(local uint4*)place = {{ "(uint4)(pack_halves(cells.s01), pack_halves(cells.s23), pack_halves(cells.s45), pack_halves(cells.s67))" if problem.half else "as_uint4(cells)" }};
{% endif %}
}
{% endmacro %}
{% macro stage_round(target, start) %}
{{ stage(target, k, start, "end", v_.keys, problem.depth, depth_pitch) }}
{{ stage("%s + %d" % (target, v_.keys * depth_pitch), v, start, "end", v_.keys, problem.width, width_pitch) }}
{% endmacro %}

const int batch = {{ grid[0] }}, first = {{ grid[1] }} * {{ v_.queries }};
const int last = min(first + {{ v_.queries }}, {{ problem.queries }}) - 1;
const int lane = thread & 31, warp = warp_number(thread);
const int warp_query = (uint)warp % {{ v_.warps_down }} * 16, warp_key = (uint)warp / {{ v_.warps_down }} * {{ v_.warp_keys }};
local uchar* rounds = scratch + {{ v_.queries * depth_pitch }};
await_inputs();
const int end = {{ keys_end("batch", "first", "last") }};
{{ stage("scratch", q, "first", "last + 1", v_.queries, problem.depth, depth_pitch) }}
{{ stage_round("rounds", "0") }}
copies_commit();

// A work-item has two queries, 8 apart: the x and y of each float4 are the first's.
const int query0 = first + warp_query + (lane >> 2), query1 = query0 + 8;
float2 top = -INFINITY, total = 0;
float4 sums[{{ width_blocks }}];
{{ unrolled("c", width_blocks) }} sums[c] = 0;

#pragma unroll 1
for (int start = 0, turn = 0; start < end; start += {{ v_.keys }}, turn ^= 1) {
    copies_wait(0);
    barrier(CLK_LOCAL_MEM_FENCE);
{% if several_rounds %}
    if (start + {{ v_.keys }} < end) {
        {{ stage_round("rounds + (turn ^ 1) * %d" % round_bytes, "start + %d" % v_.keys) }}
    }
    copies_commit();
{% endif %}
    const local uchar* keys = rounds + turn * {{ round_bytes }} + warp_key * {{ depth_pitch }};
    const local uchar* values = rounds + turn * {{ round_bytes }} + {{ v_.keys * depth_pitch }} + warp_key * {{ width_pitch }};

    float4 scores[{{ key_blocks }}], small[{{ key_blocks }}];
    {{ unrolled("j", key_blocks) }} scores[j] = small[j] = 0;
    {{ unrolled("d", depth_steps) }} {
        const uint4 a = load_matrices(scratch + (warp_query + (lane & 15)) * {{ depth_pitch }} + d * 32 + (lane >> 4) * 16);
        {{ unrolled("j", key_blocks // 2) }} {
            const uint4 b = load_matrices(keys + (j * 16 + (lane >> 4) * 8 + (lane & 7)) * {{ depth_pitch }} + d * 32 + (lane >> 3 & 1) * 16);
{% for pair in ("xy", "zw") %}
{% if problem.half %}
            scores[2 * j + {{ loop.index0 }}] = mma_half(a, b.{{ pair }}, scores[2 * j + {{ loop.index0 }}]);
{% else %}
            mma_split(a, tf32_rest(a), b.{{ pair }}, tf32_rest(b).{{ pair }}, scores[2 * j + {{ loop.index0 }}], small[2 * j + {{ loop.index0 }}]);
{% endif %}
{% endfor %}
        }
    }

    float2 highest = top;
    {{ unrolled("j", key_blocks) }} {
        const float4 dots = {{ "scores[j]" if problem.half else "corrected(scores[j], small[j])" }};
{% for e in range(4) %}
        {
            const int key = start + warp_key + j * 8 + (lane & 3) * 2 + {{ e % 2 }};
            const float masked = {{ score("dots.s%d" % e, "batch", "min(query%d, last)" % (e // 2), "min(key, end - 1)") }};
            scores[j].s{{ e }} = key < end ? masked : -INFINITY;
        }
{% endfor %}
        highest = fmax(highest, fmax(scores[j].xz, scores[j].yw));
    }
{% for mask in (1, 2) %}
    highest.x = fmax(highest.x, swap_lanes(highest.x, {{ mask }}));
    highest.y = fmax(highest.y, swap_lanes(highest.y, {{ mask }}));
{% endfor %}
    const float2 base = {{ shift("highest", "float2") }}, fade = native_exp2((top - base) * M_LOG2E_F);
    top = highest;
    total *= fade;
    {{ unrolled("j", key_blocks) }} {
        scores[j] = native_exp2((scores[j] - base.xxyy) * M_LOG2E_F);
        total += scores[j].xz + scores[j].yw;
    }

{% if problem.half %}
    {{ unrolled("c", width_blocks) }} sums[c] *= fade.xxyy;
    {{ unrolled("j", key_blocks // 2) }} {
        const float4 left = scores[2 * j], right = scores[2 * j + 1];
        const uint4 a = (uint4)(pack_halves(left.xy), pack_halves(left.zw), pack_halves(right.xy), pack_halves(right.zw));
        {{ unrolled("c", width_blocks // 2) }} {
            const uint4 b = load_transposed(values + (j * 16 + (lane & 15)) * {{ width_pitch }} + c * 32 + (lane >> 4) * 16);
            sums[2 * c] = mma_half(a, b.xy, sums[2 * c]);
            sums[2 * c + 1] = mma_half(a, b.zw, sums[2 * c + 1]);
        }
    }
{% else %}
    // The weights stay in their registers: the values' rows are taken in the order that suits them.
    {{ unrolled("c", width_blocks) }} {
        float4 large = 0, rest = 0;
        {{ unrolled("j", key_blocks) }} {
            const local uint* cell = (const local uint*)(values + (j * 8 + (lane & 3) * 2) * {{ width_pitch }}) + c * 8 + (lane >> 2);
            const uint4 a = as_uint4(scores[j].xzyw), b = (uint4)(cell[0], cell[{{ width_pitch // 4 }}], 0, 0);
            mma_split(a, tf32_rest(a), b.xy, tf32_rest(b).xy, large, rest);
        }
        sums[c] = sums[c] * fade.xxyy + corrected(large, rest);
    }
{% endif %}
}
{% for mask in (1, 2) %}
total.x += swap_lanes(total.x, {{ mask }});
total.y += swap_lanes(total.y, {{ mask }});
{% endfor %}

{% if v_.warps_across > 1 %}
// The warps that share some queries leave what they have to the first of them.
local float4* left = (local float4*)scratch + thread;
copies_wait(0);
barrier(CLK_LOCAL_MEM_FENCE);
left[0] = (float4)(top, total);
{{ unrolled("c", width_blocks) }} left[(c + 1) * {{ threads }}] = sums[c];
barrier(CLK_LOCAL_MEM_FENCE);
if (warp_key) return;
{% set apart = 32 * v_.warps_down %}
{{ unrolled("n", v_.warps_across) }} top = fmax(top, left[n * {{ apart }}].xy);
total = 0;
{{ unrolled("c", width_blocks) }} sums[c] = 0;
{{ unrolled("n", v_.warps_across) }} {
    const float4 state = left[n * {{ apart }}];
    const float2 fade = native_exp2((state.xy - {{ shift("top", "float2") }}) * M_LOG2E_F);
    total += state.zw * fade;
    {{ unrolled("c", width_blocks) }} sums[c] += left[n * {{ apart }} + (c + 1) * {{ threads }}] * fade.xxyy;
}
{% else %}
copies_wait(0);
{% endif %}
{{ unrolled("c", width_blocks) }} {
    const int d = c * 8 + (lane & 3) * 2;
{% for pair in ("xy", "zw") %}
    if (query{{ loop.index0 }} <= last && d < {{ problem.width }})
        {{ out.store(average("sums[c]." ~ pair, "total.s%d" % loop.index0, "float2"), "batch", "query%d" % loop.index0, "d", width=2) }}
{% endfor %}
}
