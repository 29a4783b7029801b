{# The loops of a `Walk`. Import them with context. #}

{# Declares the item's output coordinates o0, o1... #}
{% macro pixel() %}
{% for axis, coordinate in grid %}
const int {{ "chunk" if axis == walk.channel else "o" ~ axis }} = {{ coordinate }};
{% endfor %}
{% endmacro %}

{# Stores the `value` that its block declares, for each vector of the item's channels. #}
{% macro each_channel() %}
{% set channel = "o" ~ walk.channel %}
for (int {{ channel }} = chunk * {{ walk.chunk }}, end = min({{ channel }} + {{ walk.chunk }}, {{ walk.channels }}); {{ channel }} < end; {{ channel }} += {{ walk.width }}) {
{{ caller() }}
    {{ out.store("value", *walk.coordinates(), width=walk.width) }}
}
{% endmacro %}
