{# A strip of the last part's tiles, with as much of the earlier parts as it needs. It runs within a
   chain, which tells it its `core`. Part n has come to the tile next<n>, and the core holds its
   result from the line base<n> on. Lines are counted through all images. #}
{% macro first_line(b, tile) %}(int)((uint)({{ tile }}) * {{ b.per_tile }} / {{ b.units }}){% endmacro %}
{% macro last_line(b, tile) %}(int)(((uint)({{ tile }} + 1) * {{ b.per_tile }} - 1) / {{ b.units }}){% endmacro %}
{% macro in_source(b, line, shift) -%}
({{ line }} / {{ b.height }} * {{ b.source.height }} + clamp({{ line }} % {{ b.height }} * {{ b.step }} + {{ shift }}, 0, {{ b.source.height }}))
{%- endmacro %}
{% macro read_start(b, tile) %}{{ in_source(b, first_line(b, tile), -b.before) }}{% endmacro %}
{% macro read_end(b, tile) %}min({{ in_source(b, last_line(b, tile), b.reach - b.before) }}, {{ b.source.storage.size // b.source.pitch }}){% endmacro %}
{% set last = links | length %}
int next{{ last }} = (long){{ last_tiles }} * tile / {{ strips }};
const int end = (long){{ last_tiles }} * (tile + 1) / {{ strips }};
if (next{{ last }} == end) return;
{% for n in range(last) | reverse %}
const int top{{ n }} = {{ read_start(parts[n + 1].bands, "next%d" % (n + 1)) }};
int next{{ n }} = top{{ n }} * {{ parts[n].bands.units }} / {{ parts[n].bands.per_tile }};
int base{{ n }} = {{ first_line(parts[n].bands, "next%d" % n) }};
global float* const held{{ n }} = {{ room.pointer }} + {{ room.offset("core", code.number(links[:n] | sum(attribute="size"))) }};
{% endfor %}

{% macro advance(n) %}
{% set b = parts[n].bands %}
{% if n %}
const uint units{{ n }} = {{ read_end(b, "next%d" % n) }} * {{ parts[n - 1].bands.units }};
while ((uint)next{{ n - 1 }} * {{ parts[n - 1].bands.per_tile }} < units{{ n }}) {
    {{ advance(n - 1) }}
}
{% endif %}
{% if n < last %}
if ({{ last_line(b, "next%d" % n) }} - base{{ n }} >= {{ links[n].capacity }}) {
    // The lines that are still needed move up to the front.
    const int top = min({{ read_start(parts[n + 1].bands, "next%d" % (n + 1)) }}, {{ first_line(b, "next%d" % n) }});
    const int count = ({{ last_line(b, "next%d - 1" % n) }} + 1 - top) * {{ b.target.pitch }};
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
