{# A tile of the implicit GEMM. Local memory holds a ring of stages; a stage has a line of 128 bytes
   of the reduction for each row and each column. A line's 16-byte chunks are swizzled by its number,
   which keeps ldmatrix free of bank conflicts and is the layout that wgmma reads. #}
{% from "window.cl" import positions with context %}
{% from "products/plain_sum.cl" import plain_sum with context %}
{% set v = variant %}
{% set chunk = line // 8 %}
{% set stage_bytes = (v.rows + v.columns) * 128 %}
{% set warps = threads // 32 %}
{% set warp_columns = v.columns // v.warps_across %}
{% set row_blocks, column_blocks = v.rows // (16 * v.warps_down), warp_columns // 8 %}
{% set pass_lines = threads // 8 %}
{% set own_rows = v.rows // 32 if gathered else (v.rows + pass_lines - 1) // pass_lines %}
{% set own_columns = (v.columns + pass_lines - 1) // pass_lines %}
{% set ahead = v.stages - 1 - v.lag %}
{% set window = problem.window %}
{% set runs = warp_columns // (4 * run) %}
{% set together = 2 if runs % 2 == 0 else 1 %}
{% set early = whole_runs and row_blocks * runs == together and together * run <= 8 and out.operands | length <= 3 %}
{% macro sum4(i, j, sums="sum") %}(float4)({% for n in range(4) %}{{ sums }}[{{ i }}][{{ j }} * 4 + {{ n }}]{{ "" if loop.last else ", " }}{% endfor %}){% endmacro %}
{% macro set_sum4(i, j, value, sums="sum") %}{ const float4 all = {{ value }}; {% for n in range(4) %}{{ sums }}[{{ i }}][{{ j }} * 4 + {{ n }}] = all.s{{ n }}; {% endfor %}}{% endmacro %}
{% macro each_block() %}
#pragma unroll
for (int i = 0; i < {{ row_blocks }}; ++i)
#pragma unroll
for (int j = 0; j < {{ column_blocks }}; ++j)
{% endmacro %}

{# Declares where element `k` of the reduction lies relative to a row, and the bits that it needs. #}
{% macro locate(k) %}
{% set digits = code.unravel(k, (window | map(attribute="taps") | list) + [problem.channels]) %}
    int shift = {{ source.along(window | length + 2, digits[-1]) }};
    uint needs = {{ "1" if whole_lines else "%s < %s ? 1 : 1u << 31" % (k, code.number(problem.depth)) }};
{% for axis in window %}
    shift += {{ digits[loop.index0] }} * {{ axis.dilation * strides[loop.index0] }};
{% if axis.padded %}
    needs |= {{ 2 ** first_bits[loop.index0] }}u << ({{ digits[loop.index0] }} & 31);
{% endif %}
{% endfor %}
{% endmacro %}

{% macro load_rows(step, stage) %}
{% if gathered %}
{% for j in range((8 + warps - 1) // warps) %}
{
    const int piece = warp + {{ j * warps }};
    float cells[{{ own_rows }}][{{ chunk }}];
#pragma unroll
    for (int e = 0; e < {{ chunk }}; ++e) {
        const int k = ({{ step }}) * {{ line }} + piece * {{ chunk }} + e;
        {{ locate("k") }}
#pragma unroll
        for (int i = 0; i < {{ own_rows }}; ++i)
            cells[i][e] = (inside[i] & needs) == needs ? {{ source.load_at("origin[i] + shift") }} : 0;
    }
#pragma unroll
    for (int i = 0; i < {{ own_rows }}; ++i)
        *(local uint4*)({{ stage }} + (lane + i * 32) * 128 + ((piece ^ lane) & 7) * 16) = (uint4)(
{% for n in range(4) %}
            {{ "pack_halves((float2)(cells[i][%d], cells[i][%d]))" % (2 * n, 2 * n + 1) if problem.half else "as_uint(cells[i][%d])" % n }}{{ ");" if loop.last else "," }}
{% endfor %}
}
{% endfor %}
{% else %}
{
    const int k = ({{ step }}) * {{ line }} + (thread & 7) * {{ chunk }};
    {{ locate("k") }}
{% if problem.last_tap_halved %}
    const int real_bytes = (uint)k / {{ chunk }} % {{ window[-1].taps }} == {{ window[-1].taps - 1 }} ? 8 : 16;
{% else %}
    const int real_bytes = 16;
{% endif %}
#pragma unroll
    for (int i = 0; i < {{ own_rows }}; ++i)
        if ({{ "true" if v.rows % pass_lines == 0 else "own_line + i * %d < %d" % (pass_lines, v.rows) }})
            copy_start({{ stage }} + own_chunk + i * {{ pass_lines * 128 }},
                {{ source.pointer }} + (origin[i] + shift), (inside[i] & needs) == needs ? real_bytes : 0);
}
{% endif %}
{% endmacro %}

{% macro load_columns(step, stage) %}
#pragma unroll
for (int i = 0; i < {{ own_columns }}; ++i)
    if ({{ "true" if v.columns % pass_lines == 0 else "own_line + i * %d < %d" % (pass_lines, v.columns) }})
        copy_start({{ stage }} + {{ v.rows * 128 }} + own_chunk + i * {{ pass_lines * 128 }},
            {{ weights.pointer }} + (packed[i] + ({{ step }}) * {{ problem.columns * line }}), 16);
{% endmacro %}

{# The epilogue's operands, a few runs at a time and unconditionally, so that their latencies overlap. #}
{% macro fetch_operands(i, g) %}
{% for h in range(2) %}
const int row{{ h }} = own_row + {{ i }} * {{ 16 * v.warps_down }} + {{ 8 * h }};
{% endfor %}
{% for n in range(together) %}
const int column{{ n }} = own_column + ({{ g }} + {{ n }}) * {{ 4 * run }};
{% for h in range(2) %}
{{ out.fetch(n ~ h, "batch", "min(row%d, %s - 1)" % (h, code.number(problem.rows)), "min(column%d, %s - %d)" % (n, code.number(problem.columns), run), width=run) }}
{% endfor %}
{% endfor %}
{% endmacro %}

{% set place = code.unravel("tile", grid) %}
const int batch = {{ place[0] }}, first_row = {{ place[1] }} * {{ v.rows }}, first_column = {{ place[2] }} * {{ v.columns }};
const int split = {{ place[3] }};
const int first_step = split * {{ steps }} / {{ v.splits }}, end_step = (split + 1) * {{ steps }} / {{ v.splits }};
const int lane = thread & 31, warp = warp_number(thread);
const int warp_row = (uint)warp % {{ v.warps_down }} * 16, warp_column = (uint)warp / {{ v.warps_down }} * {{ warp_columns }};
const int own_line = (uint)thread / 8, own_chunk = own_line * 128 + ((thread ^ own_line) & 7) * 16;
const int own_row = first_row + warp_row + (lane >> 2), own_column = first_column + warp_column + (lane & 3) * {{ run }};

// Columns are dealt to lines so that each work-item's sums are runs of {{ run }} neighbours.
int packed[{{ own_columns }}];
#pragma unroll
for (int i = 0; i < {{ own_columns }}; ++i) {
    const uint n = own_line + i * {{ pass_lines }};
    const int column = first_column + n / {{ 4 * run }} * {{ 4 * run }} + n % 8 / 2 * {{ run }} + n % {{ 4 * run }} / 8 * 2 + n % 2;
    packed[i] = (batch * {{ steps * problem.columns }} + min(column, {{ problem.columns }} - 1)) * {{ line }} + (thread & 7) * {{ chunk }};
}
{% if not constant_weights %}
await_inputs();
{% endif %}
for (int step = first_step; step < min(first_step + {{ ahead }}, end_step); ++step) {
    {{ load_columns("step", "scratch + (step - first_step) * %d" % stage_bytes) }}
}
{% if prefetch %}
for (uint n = thread + {{ ahead * v.columns }}; n < (end_step - first_step) * {{ v.columns }}; n += {{ threads }})
    prefetch_line({{ weights.pointer }} + ((batch * {{ steps }} + first_step + n / {{ v.columns }}) * {{ problem.columns }}
        + min(first_column + (int)(n % {{ v.columns }}), {{ problem.columns }} - 1)) * {{ line }});
{% endif %}

// Each row has a bit for being real, and one for each tap of each axis that is not in the padding.
int origin[{{ own_rows }}];
uint inside[{{ own_rows }}];
#pragma unroll
for (int i = 0; i < {{ own_rows }}; ++i) {
    const int row = first_row + {{ "lane + i * 32" if gathered else "own_line + i * %d" % pass_lines }};
{% set position = code.unravel("row", problem.row_shape) %}
    origin[i] = {{ source.along(0, "batch") }} + {{ source.along(1, position[0]) }};
    inside[i] = row < {{ problem.rows }};
{% for axis in window %}
    {
        const int start = {{ position[loop.index] }} * {{ axis.stride }} - {{ code.number(axis.before) }};
        origin[i] += start * {{ strides[loop.index0] }};
{% if axis.padded %}
#pragma unroll
        for (int t = 0; t < {{ axis.taps }}; ++t)
            inside[i] |= (uint)((uint)(start + t * {{ axis.dilation }}) < {{ axis.extent }}) << ({{ first_bits[loop.index0] }} + t);
{% endif %}
    }
{% endfor %}
}
{% if constant_weights %}
await_inputs();
{% endif %}
#pragma unroll {{ 1 if gathered or ahead > 4 else ahead }}
for (int n = 0; n < {{ ahead }}; ++n) {
    if (first_step + n < end_step) {
        {{ load_rows("first_step + n", "scratch + n * %d" % stage_bytes) }}
    }
    copies_commit();
}
{% if early %}
{{ fetch_operands(0, 0) }}
{% endif %}

float sum[{{ row_blocks }}][{{ column_blocks * 4 }}];
{% if not problem.half %}
float correction[{{ row_blocks }}][{{ column_blocks * 4 }}], part[{{ column_blocks * 4 }}];
{{ each_block() }} {{ set_sum4("i", "j", "0", "correction") }}
#pragma unroll
for (int n = 0; n < {{ column_blocks * 4 }}; ++n) part[n] = 0;
{% endif %}
{{ each_block() }} {{ set_sum4("i", "j", "0") }}

{% macro refill() %}
{% if refills %}
if (step + {{ ahead }} < end_step) {
    {{ load_columns("step + %d" % ahead, "scratch + writing") }}
    {{ load_rows("step + %d" % ahead, "scratch + writing") }}
}
{% endif %}
copies_commit();
{% endmacro %}
{% macro row_fragment(i, k) %}load_matrices(rows + (warp_row + {{ i }} * {{ 16 * v.warps_down }} + (lane & 15)) * 128 + ((2 * {{ k }} + (lane >> 4)) ^ (lane & 7)) * 16){% endmacro %}
{% macro load_fragments(k) %}
#pragma unroll
for (int i = 0; i < {{ row_blocks }}; ++i) a[{{ k }}][i] = {{ row_fragment("i", k) }};
#pragma unroll
for (int j = 0; j < {{ column_blocks // 2 }}; ++j)
    b[{{ k }}][j] = load_matrices(columns + (j * 16 + (lane >> 4) * 8 + (lane & 7)) * 128 + ((2 * {{ k }} + (lane >> 3 & 1)) ^ (lane & 7)) * 16);
{% endmacro %}
int reading = 0, writing = {{ ahead * stage_bytes }};
#pragma unroll 1
for (int step = first_step; step < end_step; ++step) {
    copies_wait({{ ahead - 1 }});
    const local uchar* rows = scratch + reading;
    const local uchar* columns = rows + {{ v.rows * 128 }} + warp_column * 128;
{% if v.warpgroups and problem.half %}
    warpgroup_see_stores();
    barrier(CLK_LOCAL_MEM_FENCE);
{% if not gathered %}
    {{ refill() }}
{% endif %}
    warpgroup_begin();
#pragma unroll
    for (int k = 0; k < 128; k += 32)
#pragma unroll
        for (int i = 0; i < {{ row_blocks }}; ++i)
            warpgroup_half{{ warp_columns }}(sum[i], matrix(rows + (warp_row & ~63) * 128, i * {{ 16 * v.warps_down * 128 }} + k), matrix(columns, k));
    warpgroup_commit();
{% if gathered %}
    {{ refill() }}
{% endif %}
    warpgroup_wait({{ v.lag }});
{% elif v.warpgroups %}
    // Each work-item splits the weights that it copied. Their rests alternate between two buffers.
    local uchar* rests = scratch + {{ ring_bytes }} + (step & 1) * {{ v.columns * 128 }};
#pragma unroll
    for (int i = 0; i < {{ own_columns }}; ++i)
        if ({{ "true" if v.columns % pass_lines == 0 else "own_line + i * %d < %d" % (pass_lines, v.columns) }})
            *(local uint4*)(rests + own_chunk + i * {{ pass_lines * 128 }}) =
                tf32_rest(*(const local uint4*)(rows + {{ v.rows * 128 }} + own_chunk + i * {{ pass_lines * 128 }}));
    warpgroup_see_stores();
    barrier(CLK_LOCAL_MEM_FENCE);
    uint4 a[4], a_rest[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) a_rest[k] = tf32_rest(a[k] = {{ row_fragment(0, "k") }});
    warpgroup_begin();
#pragma unroll
    for (int k = 0; k < 4; ++k) warpgroup_tf32_{{ warp_columns }}(part, a[k], matrix(columns, 32 * k), k);
    warpgroup_commit();
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        warpgroup_tf32_{{ warp_columns }}(correction[0], a_rest[k], matrix(columns, 32 * k), 1);
        warpgroup_tf32_{{ warp_columns }}(correction[0], a[k], matrix(rests + warp_column * 128, 32 * k), 1);
    }
    warpgroup_commit();
    {{ refill() }}
    warpgroup_wait(1);
#pragma unroll
    for (int n = 0; n < {{ column_blocks * 4 }}; ++n) {
        warpgroup_settle(part[n]);
        sum[0][n] += part[n];
    }
    warpgroup_wait(0);
{% else %}
    barrier(CLK_LOCAL_MEM_FENCE);
    // Fragments that are loaded before the copies start cannot be moved down to their first use.
{% set preloaded = 4 if row_blocks + column_blocks // 2 <= 3 else 1 %}
    uint4 a[4][{{ row_blocks }}], b[4][{{ column_blocks // 2 }}];
#pragma unroll
    for (int k = 0; k < {{ preloaded }}; ++k) {
        {{ load_fragments("k") }}
    }
    {{ refill() }}
#pragma unroll
    for (int k = 0; k < 4; ++k) {
        if (k >= {{ preloaded }}) {
            {{ load_fragments("k") }}
        }
        {{ each_block() }} {
            const uint4 pair = b[k][j / 2];
{% if problem.half %}
            {{ set_sum4("i", "j", "mma_half(a[k][i], j %% 2 ? pair.zw : pair.xy, %s)" % sum4("i", "j")) }}
{% else %}
            const uint4 rest = tf32_rest(pair);
            float4 large = {{ sum4("i", "j") }}, small = {{ sum4("i", "j", "correction") }};
            mma_split(a[k][i], tf32_rest(a[k][i]), (j % 2 ? pair.zw : pair.xy), (j % 2 ? rest.zw : rest.xy), large, small);
            {{ set_sum4("i", "j", "large") }}
            {{ set_sum4("i", "j", "small", "correction") }}
{% endif %}
        }
    }
{% endif %}
    reading = reading == {{ (v.stages - 1) * stage_bytes }} ? 0 : reading + {{ stage_bytes }};
    writing = writing == {{ (v.stages - 1) * stage_bytes }} ? 0 : writing + {{ stage_bytes }};
}
{% if v.warpgroups %}
warpgroup_wait(0);
#pragma unroll
for (int n = 0; n < {{ row_blocks * column_blocks * 4 }}; ++n)
    warpgroup_settle({{ "sum" if problem.half else "correction" }}[n / {{ column_blocks * 4 }}][n % {{ column_blocks * 4 }}]);
{% endif %}
{% if not problem.half %}
{{ each_block() }} {{ set_sum4("i", "j", "corrected(%s, %s)" % (sum4("i", "j"), sum4("i", "j", "correction"))) }}
{% endif %}

{% if v.splits > 1 %}
// Whichever split ends last adds up all of them, in a fixed order.
{% set blocks = row_blocks * column_blocks %}
const int whole = (uint)tile / {{ v.splits }};
global float4* parts = (global float4*){{ partials.pointer }} + whole * {{ v.splits * blocks * threads }} + thread;
{% set real = "first_row + warp_row + i * %d < %s" % (16 * v.warps_down, code.number(problem.rows)) %}
{{ each_block() }}
    if ({{ real }}) parts[(split * {{ blocks }} + i * {{ column_blocks }} + j) * {{ threads }}] = {{ sum4("i", "j") }};
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
if (thread == 0) *(local int*)scratch = count_and_read({{ arrivals.pointer }} + whole);
barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
if (*(local int*)scratch != {{ v.splits - 1 }}) return;
if (thread == 0) {{ arrivals.pointer }}[whole] = 0;
{{ each_block() }} {{ set_sum4("i", "j", "0") }}
#pragma unroll {{ [v.splits, [16 // blocks, 1] | max] | min }}
for (int n = 0; n < {{ v.splits }}; ++n)
    {{ each_block() }}
        if ({{ real }}) {{ set_sum4("i", "j", "%s + load_shared_result(parts + (n * %d + i * %d + j) * %d)" % (sum4("i", "j"), blocks, column_blocks, threads)) }}
{% endif %}

{# Declares the place of the n-th of a work-item's results. #}
{% macro locate_result() %}
const int i = n / {{ runs * 2 * run }}, g = n / {{ 2 * run }} % {{ runs }}, h = n / {{ run }} % 2, e = n % {{ run }};
const int row = own_row + i * {{ 16 * v.warps_down }} + 8 * h, column = own_column + g * {{ 4 * run }} + e;
{% endmacro %}
{% if problem.block %}
// An infinity or a NaN has reached the other groups through the zeros between them.
float4 zero_if_finite = 0;
{{ each_block() }} zero_if_finite += {{ sum4("i", "j") }} * 0;
if (any(isnan(zero_if_finite))) {
#pragma unroll 1
    for (int n = 0; n < {{ row_blocks * runs * 2 * run }}; ++n) {
        {{ locate_result() }}
        if (row >= {{ problem.rows }} || column >= {{ problem.columns }}) continue;
{% set position = code.unravel("row", problem.row_shape) %}
{% set term = "(tap * %d + channel)" % problem.channels %}
        const int sample = {{ position[0] }}, first = column / {{ problem.block[1] }} * {{ problem.block[0] }};
        {{ positions(position[1:]) }}
{% call plain_sum("batch", "first", "first + %d" % problem.block[0], mending=true) %}
        {{ weights.load("batch", "%s / %d" % (term, line), "column", "%s %% %d" % (term, line)) }}
{% endcall %}
        {{ out.store("total", "batch", "row", "column") }}
    }
    return;
}
{% endif %}

{% macro sums(i, h, g) %}(float{{ run }})({% for n in range(run) %}sum[{{ i }}][({{ g }}) * {{ 2 * run }} + {{ n // 2 * 4 + n % 2 }} + 2 * ({{ h }})]{{ "" if loop.last else ", " }}{% endfor %}){% endmacro %}
{% if whole_runs %}
#pragma unroll
for (int i = 0; i < {{ row_blocks }}; ++i)
#pragma unroll
for (int g = 0; g < {{ runs }}; g += {{ together }}) {
{% if not early %}
    {{ fetch_operands("i", "g") }}
{% endif %}
{% for h in range(2) %}
{% for n in range(together) %}
    if (row{{ h }} < {{ problem.rows }} && column{{ n }} < {{ problem.columns }})
        {{ out.finish(n ~ h, sums("i", h, "g + %d" % n), "batch", "row%d" % h, "column%d" % n, width=run) }}
{% endfor %}
{% endfor %}
}
{% else %}
#pragma unroll
for (int n = 0; n < {{ row_blocks * runs * 2 * run }}; ++n) {
    {{ locate_result() }}
    if (row < {{ problem.rows }} && column < {{ problem.columns }})
        {{ out.store("sum[i][g * %d + e / 2 * 4 + e %% 2 + 2 * h]" % (2 * run), "batch", "row", "column") }}
}
{% endif %}
