{% from "items.cl" import each with context %}
{% from "products/patches.cl" import both_axes with context %}
{% set down, across = patches.filters %}
{% set taps = problem.window | map(attribute="taps") | list %}
{% call each() %}
{% call(step, i, j, value) both_axes(down.weights, across.weights, taps, (down.points, across.points)) %}
{% if step == "load" %}
    {{ weights.load("(i * %d + %d) * %s + item * %d" % (taps[1], j, size, width), width=width) }}
{% else %}
    {{ target.store(value, "(%d + j) * %s + item * %d" % (i * across.points, size, width), width=width) }}
{% endif %}
{% endcall %}
{% endcall %}
