{# The frame of a kernel that Sliding launches. Import it with context.
   Its block gives the kernel's own parts: caller("add", sum, cell, tap), which takes a cell into a
   sum, and caller("finish", sum, position), which completes the sum at a position of the last axis.
   `term` says which input of its group the cell is. Cells outside the source are `identity`. #}
{% from "items.cl" import each with context %}
{% from "window.cl" import each_tap, positions with context %}
{% macro slide(identity) %}
{% set part = caller %}
{% set width, pixels, line, outer = variant.width, range(variant.pixels), window[-1], window[:-1] %}
{% set vector = source.type ~ (width if width > 1 else "") %}
{% set index = "long" if device.is_cpu else "int" %}
{% set terms, spread = group[0], width > group[1] > 1 %}
{% macro load(at, term) %}
{% set pixel = ["sample"] + names("i", outer) + [at] %}
{% if group == (1, 1) %}{{ source.load(*(pixel + ["channel"]), width=width) }}
{%- elif spread %}({{ source.load(*(pixel + ["channel"]), width=width) }}).s
{%- for lane in range(width) %}{{ "%x" % (lane - lane % terms + term) }}{% endfor %}
{%- else %}({{ vector }})({{ source.load(*(pixel + ["(uint)channel / %d * %d + term" % (group[1], terms)])) }})
{%- endif %}
{% endmacro %}
{% macro declare(name, at, safe, term) %}
{% set within = "true" if safe else "(uint)(%s) < %s" % (at, code.number(line.extent)) %}
{% if eager %}
    // No branch stands between the loads, so that their latencies overlap.
    {{ vector }} {{ name }} = {{ load(at if safe else "%s ? %s : 0" % (within, at), term) }};
    {{ name }} = inside & ({{ within }}) ? {{ name }} : ({{ vector }})({{ identity }});
{% else %}
    const {{ vector }} {{ name }} = {{ within }} ? {{ load(at, term) }} : ({{ vector }})({{ identity }});
{% endif %}
{% endmacro %}
{% call each() %}
const int sample = {{ grid[0] }};
{{ positions(grid[1:-2]) }}
const {{ index }} first = {{ grid[-2] }} * {{ variant.pixels }};
const {{ index }} start = first * {{ line.stride }} - {{ code.number(line.before) }};
#pragma unroll 1
for ({{ index }} lane = 0; lane < {{ run }}; lane += {{ width }}) {
    const {{ index }} channel = {{ grid[-1] }} * {{ run }} + lane;
{% if prefetch %}
    // Cells are read across channels, which no hardware foresees. The lines that no earlier window
    // has touched are asked for in memory order, a few blocks ahead.
{% set lead = variant.pixels * (1 if channels is not integer else 1 + 512 // (variant.pixels * channels)) %}
{% for back in range(([outer[-1].stride, outer[-1].taps] | min) if outer else 1) %}
{% set place = [] %}
{% for axis in outer %}
{% set _ = place.append("o%d * %d + %d - %s" % (loop.index0, axis.stride, (axis.taps - 1 - back * loop.last) * axis.dilation, code.number(axis.before))) %}
{% endfor %}
{% for at in range(0, variant.pixels * line.stride * width, 16) %}
    __builtin_prefetch({{ source.pointer }} + {{ source.offset("sample", *(place + ["start + %d" % (lead * line.stride + line.taps), "channel * %d + %d" % (variant.pixels * line.stride, at)])) }}, 0, 3);
{% endfor %}
{% endfor %}
{% for at in range(0, variant.pixels * width, 16) %}
    __builtin_prefetch({{ out.target.pointer }} + {{ out.target.offset("sample", *(names("o", outer) + ["first + %d" % lead, "channel * %d + %d" % (variant.pixels, at)])) }}, 0, 3);
{% endfor %}
{% endif %}
{% for pixel in pixels %}
    {{ vector }} sum{{ pixel }} = {{ identity }};
{% endfor %}
{% call each_tap(outer, eager, rolled=terms > 1) %}
{# A swizzle needs a constant term. #}
{% for term in range(terms) if spread or term == 0 %}
{% if spread or terms == 1 %}
    {
    const int term = {{ term }};
{% else %}
#pragma unroll 1
    for (long term = 0; term < {{ terms }}; ++term) {
{% endif %}
{% for cell, uses in cells %}
    {{ declare("cell%d" % cell, "start + %d" % cell, cell in safe, term) }}
{% for pixel, t in uses %}
    {{ part("add", "sum%d" % pixel, "cell%d" % cell, "tap * %d + %d" % (line.taps, t)) }}
{% endfor %}
{% else %}
    for (int t = 0; t < {{ line.taps }}; ++t) {
{% for pixel in pixels %}
        {{ declare("cell%d" % pixel, "start + %d + t * %d" % (pixel * line.stride, line.dilation), false, term) }}
        {{ part("add", "sum%d" % pixel, "cell%d" % pixel, "tap * %d + t" % line.taps) }}
{% endfor %}
    }
{% endfor %}
    }
{% endfor %}
{% endcall %}
{% for pixel in pixels %}
    const {{ index }} last{{ pixel }} = {{ ("first + %d" if whole_blocks else "min((int)first + %%d, %s - 1)" % code.number(line.outputs)) % pixel }};
    {{ out.fetch(pixel | string, "sample", *(names("o", outer) + ["last%d" % pixel, "channel"]), width=width) }}
{% endfor %}
{% for pixel in pixels %}
    if (last{{ pixel }} == first + {{ pixel }}) {
        {{ part("finish", "sum%d" % pixel, "last%d" % pixel, none) }}
        {{ out.finish(pixel | string, "sum%d" % pixel, "sample", *(names("o", outer) + ["last%d" % pixel, "channel"]), width=width) }}
    }
{% endfor %}
}
{% endcall %}
{% endmacro %}
