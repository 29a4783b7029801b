{% from "items.cl" import each with context %}
{% from "products/gather.cl" import each_tap, inside, locate with context %}
{% from "products/quads.cl" import store_quads with context %}
{% set rows, quads = range(variant.rows), range(variant.quads) %}
{% call each() %}
    const int batch = {{ grid[0] }}, part = batch, block = {{ grid[1] }}, first = {{ grid[2] }};
{% for r in rows %}
    {{ locate(r, "min(first + %d * %s, %s - 1)" % (r, code.number(spacing), code.number(problem.rows))) }}
    float4 {% for q in quads %}sum{{ r }}_{{ q }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
    int at = {{ weights.offset("batch", "block", 0, 0, 0, 0, 0) }};
{% call each_tap() %}
    for (int channel = 0; channel < {{ problem.channels }}; channel += 4) {
{% for r in rows %}
        const int offset{{ r }} = corner{{ r }} + shift + {{ source.along(problem.window | length + 2, "channel") }};
        float4 cells{{ r }} = 0;
        if {{ inside(r) }} {
{% if whole_quads %}
            cells{{ r }} = {{ source.load_at("offset%d" % r, 4) }};
{% else %}
{% for lane in range(4) %}
            if (channel + {{ lane }} < {{ problem.channels }})
                cells{{ r }}.s{{ lane }} = {{ source.load_at("offset%d + %s" % (r, source.along(problem.window | length + 2, lane))) }};
{% endfor %}
{% endif %}
        }
{% endfor %}
{% for q in quads %}
{% for lane in range(4) %}
        const float4 weight{{ q }}_{{ lane }} = {{ weights.load_at("at + %d" % (16 * q + 4 * lane), 4) }};
        {% for r in rows %}sum{{ r }}_{{ q }} += cells{{ r }}.s{{ lane }} * weight{{ q }}_{{ lane }}; {% endfor %}

{% endfor %}
{% endfor %}
        at += {{ 16 * variant.quads }};
    }
{% endcall %}
{% set sums, places = [], [] %}
{% for r in rows %}
{% for q in quads %}
{% set _ = sums.append("sum%d_%d" % (r, q)), places.append(("first + %d * %s" % (r, code.number(spacing)), "(block * %d + %d) * 4" % (variant.quads, q))) %}
{% endfor %}
{% endfor %}
    {{ store_quads(sums, places) }}
{% endcall %}
