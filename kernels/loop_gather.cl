{% from "items.cl" import each with context %}
{% macro copy(width) %}
{% set loads = [] %}
{% for source, at in sources %}
{% set _ = loads.append(source.load(*at, width=width)) %}
{% endfor %}
{{ out.store(loads | join(" + "), *(names("c", grid[:-1]) + ["column"]), width=width) }}
{% endmacro %}
{% call each() %}
{% for coordinate in grid[:-1] %}
    const int c{{ loop.index0 }} = {{ coordinate }};
{% endfor %}
{% for position in positions %}
    const int p{{ loop.index0 }} = {{ position }};
{% endfor %}
    int column = {{ grid[-1] }} * {{ span }};
{% if span == width and not ragged %}
    {{ copy(width) }}
{% else %}
    const int end = min(column + {{ span }}, {{ columns }});
    for (; column + {{ width }} <= end; column += {{ width }}) {{ copy(width) }}
{% if ragged %}
    for (; column < end; ++column) {{ copy(1) }}
{% endif %}
{% endif %}
{% endcall %}
