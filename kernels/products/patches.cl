{# Winograd's transforms of one patch. Import it with context: it needs Patches.context and `width`. #}
{% from "products/plain_sum.cl" import plain_sum with context %}
{% set vector = "float" ~ (width if width > 1 else "") %}
{% set down, across = patches.filters %}
{% set dy, dx = problem.window[0].dilation, problem.window[1].dilation %}
{# A CPU has too few registers for a patch, and loops are quicker to compile. #}
{% set unroll = "#pragma unroll" ~ (" 1" if device.is_cpu else "") %}

{# Transforms a matrix of `shape` along both axes, into one of `result_shape`. The block gives
   caller("load", i, j), an expression, and caller("store", i, j, value), statements. #}
{% macro both_axes(vertical, horizontal, shape, result_shape) %}
{{ vector }} between[{{ shape[0] }}][{{ result_shape[1] }}];
{{ unroll }}
for (int i = 0; i < {{ shape[0] }}; ++i) {
{% for j in range(shape[1]) %}
    const {{ vector }} given{{ j }} = {{ caller("load", "i", j, none) }};
{% endfor %}
    {{ transformed(horizontal, names("given", range(shape[1])), vector, "made") }}
{% for j in range(result_shape[1]) %}
    between[i][{{ j }}] = made{{ j }};
{% endfor %}
}
{{ unroll }}
for (int j = 0; j < {{ result_shape[1] }}; ++j) {
{% for i in range(shape[0]) %}
    const {{ vector }} given{{ i }} = between[{{ i }}][j];
{% endfor %}
    {{ transformed(vertical, names("given", range(shape[0])), vector, "made") }}
{% for i in range(result_shape[0]) %}
    {{ caller("store", i, "j", "made%d" % i) }}
{% endfor %}
}
{% endmacro %}

{# Declares the sample and the first result of a patch. #}
{% macro locate_patch(patch) %}
{% set place = code.unravel(patch, patches.grid) %}
const int sample = {{ place[0] }};
{% for name, at, step in (("y", place[1], dy), ("x", place[2], dx)) %}
const int {{ name }} = (uint){{ at }} / {{ step }} * {{ step * patches.outputs[loop.index0] }} + (uint){{ at }} % {{ step }};
{% endfor %}
{% endmacro %}

{# Reads a located patch of `source` at `channel`. caller(point, value) stores each point. #}
{% macro transform_cells() %}
{% set store, rows, columns = caller, problem.window[0], problem.window[1] %}
const int top = y - {{ code.number(rows.before) }}, left = x - {{ code.number(columns.before) }};
{% call(step, i, j, value) both_axes(down.cells, across.cells, (down.points, across.points), (down.points, across.points)) %}
{% if step == "load" %}
(uint)(top + i * {{ dy }}) < {{ rows.extent }} && (uint)(left + {{ j * dx }}) < {{ columns.extent }}
    ? {{ source.load(0, "sample", "top + i * %d" % dy, "left + %d" % (j * dx), "channel", width=width) }} : ({{ vector }})0
{% else %}
{{ store("%d + j" % (i * across.points), value) }}
{% endif %}
{% endcall %}
{% endmacro %}

{# Writes a located patch to `out` at `column`. caller(point) is the sum at each point.
   The transforms spread an infinity or a NaN over the patch, which is then made again from `source`
   and `plain_weights`. #}
{% macro transform_results() %}
{% set load, rows, columns = caller, problem.window[0], problem.window[1] %}
{{ vector }} zero_if_finite = 0;
{% call(step, i, j, value) both_axes(down.results, across.results, (down.points, across.points), patches.outputs) %}
{% if step == "load" %}
{{ load("i * %d + %d" % (across.points, j)) }}
{% else %}
zero_if_finite += {{ value }} * 0;
if (y + {{ i * dy }} < {{ rows.outputs }} && x + j * {{ dx }} < {{ columns.outputs }})
    {{ out.store(value, 0, "sample", "y + %d" % (i * dy), "x + j * %d" % dx, "column", width=width) }}
{% endif %}
{% endcall %}
if ({{ "any" if width > 1 else "" }}(isnan(zero_if_finite)))
#pragma unroll 1
    for (int n = 0; n < {{ patches.outputs[0] * patches.outputs[1] }}; ++n) {
        const int o0 = y + n / {{ patches.outputs[1] }} * {{ dy }}, o1 = x + n % {{ patches.outputs[1] }} * {{ dx }};
        if (o0 >= {{ rows.outputs }} || o1 >= {{ columns.outputs }}) continue;
{% call plain_sum(0, 0, problem.channels, width, mending=true) %}
        {{ plain_weights.load("tap", "channel", "column", width=width) }}
{% endcall %}
        {{ out.store("total", 0, "sample", "o0", "o1", "column", width=width) }}
    }
{% endmacro %}
