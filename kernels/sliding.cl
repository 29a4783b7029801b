{# The frame of a kernel that Sliding launches. Import it with context.
   Its block gives the kernel's own parts: caller("add", sum, cell, tap), which takes a cell into a
   sum, and caller("finish", sum, position), which completes the sum at a position of the last axis.
   Cells outside the source are `identity`. #}
{% from "items.cl" import each with context %}
{% from "window.cl" import each_tap, positions with context %}
{% macro slide(identity) %}
{% set part = caller %}
{% set width, pixels, line, outer = variant.width, range(variant.pixels), window[-1], window[:-1] %}
{% set vector = source.type ~ (width if width > 1 else "") %}
{% macro load(at) %}{{ source.load("sample", *(names("i", outer) + [at, "channel"]), width=width) }}{% endmacro %}
{% macro declare(name, at, safe) %}
{% set within = "true" if safe else "(uint)(%s) < %s" % (at, code.number(line.extent)) %}
{% if eager %}
    // No branch stands between the loads, so that their latencies overlap.
    {{ vector }} {{ name }} = {{ load(at if safe else "%s ? %s : 0" % (within, at)) }};
    {{ name }} = inside & ({{ within }}) ? {{ name }} : ({{ vector }})({{ identity }});
{% else %}
    const {{ vector }} {{ name }} = {{ within }} ? {{ load(at) }} : ({{ vector }})({{ identity }});
{% endif %}
{% endmacro %}
{% call each() %}
const int sample = {{ grid[0] }};
{{ positions(grid[1:-2]) }}
const int first = {{ grid[-2] }} * {{ variant.pixels }};
const int start = first * {{ line.stride }} - {{ code.number(line.before) }};
#pragma unroll 1
for (int lane = 0; lane < {{ run }}; lane += {{ width }}) {
    const int channel = {{ grid[-1] }} * {{ run }} + lane;
{% for pixel in pixels %}
    {{ vector }} sum{{ pixel }} = {{ identity }};
{% endfor %}
{% call each_tap(outer, eager) %}
{% for cell, uses in cells %}
    {{ declare("cell%d" % cell, "start + %d" % cell, cell in safe) }}
{% for pixel, t in uses %}
    {{ part("add", "sum%d" % pixel, "cell%d" % cell, "tap * %d + %d" % (line.taps, t)) }}
{% endfor %}
{% else %}
    for (int t = 0; t < {{ line.taps }}; ++t) {
{% for pixel in pixels %}
        {{ declare("cell%d" % pixel, "start + %d + t * %d" % (pixel * line.stride, line.dilation), false) }}
        {{ part("add", "sum%d" % pixel, "cell%d" % pixel, "tap * %d + t" % line.taps) }}
{% endfor %}
    }
{% endfor %}
{% endcall %}
{% for pixel in pixels %}
    const int last{{ pixel }} = {{ ("first + %d" if whole_blocks else "min(first + %%d, %s - 1)" % code.number(line.outputs)) % pixel }};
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
