{# A strip of the last part's tiles, with as much of the earlier parts as it needs. It runs within a
   chain, which tells it its `core`. Part n has come to the tile next<n>, and the core holds its
   result from the line base<n> on. Lines are counted through all images. #}
{% macro first_band(b, tile) %}(uint)({{ tile }}) * {{ b.per_tile }} / {{ b.units }}{% endmacro %}
{% macro last_band(b, tile) %}((uint)({{ tile }} + 1) * {{ b.per_tile }} - 1) / {{ b.units }}{% endmacro %}
{% macro line(b, band, height, step, shift) -%}
(int)(({{ band }}) / {{ b.count }} * {{ height }} + clamp((int)(({{ band }}) % {{ b.count }}) * {{ step }} + {{ shift }}, 0, {{ height }}))
{%- endmacro %}
{% macro read_start(b, tile) %}{{ line(b, first_band(b, tile), b.source.height, b.step, -b.before) }}{% endmacro %}
{% macro read_end(b, tile) %}min({{ line(b, last_band(b, tile), b.source.height, b.step, b.reach - b.before) }}, {{ b.source.storage.size // b.source.pitch }}){% endmacro %}
{% macro write_start(b, tile) %}{{ line(b, first_band(b, tile), b.height, b.lines, 0) }}{% endmacro %}
{% macro write_end(b, tile) %}{{ line(b, last_band(b, tile), b.height, b.lines, b.lines) }}{% endmacro %}
{# The units of work before a line's band, or with `up`, before all lines above it are written. #}
{% macro units_before(b, at, up) -%}
((uint){{ at }} / {{ b.height }} * {{ b.count }} + ((uint){{ at }} % {{ b.height }} + {{ (b.lines - 1) * up }}) / {{ b.lines }}) * {{ b.units }}
{%- endmacro %}
{% set last = links | length %}
int next{{ last }} = (long){{ last_tiles }} * tile / {{ strips }};
const int end = (long){{ last_tiles }} * (tile + 1) / {{ strips }};
if (next{{ last }} == end) return;
{% for n in range(last) | reverse %}
const int top{{ n }} = {{ read_start(parts[n + 1].bands, "next%d" % (n + 1)) }};
int next{{ n }} = {{ units_before(parts[n].bands, "top%d" % n, 0) }} / {{ parts[n].bands.per_tile }};
int base{{ n }} = {{ write_start(parts[n].bands, "next%d" % n) }};
global float* const held{{ n }} = {{ room.pointer }} + {{ room.offset("core", code.number(links[:n] | sum(attribute="size"))) }};
{% endfor %}

{% macro advance(n) %}
{% set b = parts[n].bands %}
{% if n %}
const int needed{{ n }} = {{ read_end(b, "next%d" % n) }};
const uint units{{ n }} = {{ units_before(parts[n - 1].bands, "needed%d" % n, 1) }};
while ((uint)next{{ n - 1 }} * {{ parts[n - 1].bands.per_tile }} < units{{ n }}) {
    {{ advance(n - 1) }}
}
{% endif %}
{% if n < last %}
if ({{ write_end(b, "next%d" % n) }} - base{{ n }} > {{ links[n].capacity }}) {
    // The lines that are still needed move up to the front.
    const int top = min({{ read_start(parts[n + 1].bands, "next%d" % (n + 1)) }}, {{ write_start(b, "next%d" % n) }});
    const int count = ({{ write_end(b, "next%d - 1" % n) }} - top) * {{ b.target.pitch }};
    const global float* const from = held{{ n }} + (top - base{{ n }}) * {{ b.target.pitch }};
#pragma unroll 1
    for (int at = 0; at < count; at += 16) *(global float16*)(held{{ n }} + at) = vload16(0, from + at);
    base{{ n }} = top;
}
{% endif %}
{{ parts[n].name }}_stage(next{{ n }}++, 0, core, scratch{% for argument in parts[n].arguments %}, (
    {{- parts[n].kinds[loop.index0] }})({{ argument }}){% endfor %});
{% endmacro %}
while (next{{ last }} < end) {
    {{ advance(last) }}
}
