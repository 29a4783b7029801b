{% from "items.cl" import each with context %}
{% from "products/patches.cl" import locate_patch, transform_results with context %}
{% call each() %}
    const int patch = {{ grid[0] }}, column = {{ grid[1] }} * {{ width }};
    {{ locate_patch("patch") }}
{% call(point) transform_results() %}
    {{ sums.load(point, "patch", "column", width=width) }}
{% endcall %}
{% endcall %}
