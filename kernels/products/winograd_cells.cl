{% from "items.cl" import each with context %}
{% from "products/patches.cl" import locate_patch, transform_cells with context %}
{% call each() %}
    const int patch = {{ grid[0] }}, channel = {{ grid[1] }} * {{ width }};
    {{ locate_patch("patch") }}
{% call(point, value) transform_cells() %}
    {{ cells.store(value, point, "patch", "channel", width=width) }}
{% endcall %}
{% endcall %}
