{% from "items.cl" import each with context %}
{% from "window.cl" import positions with context %}
{% from "products/plain_sum.cl" import plain_sum with context %}
{% set place = code.unravel("row", problem.row_shape) %}
{% call each() %}
    const int batch = {{ grid[0] }}, row = {{ grid[1] }}, column = {{ grid[2] }};
    const int sample = {{ place[0] }};
    {{ positions(place[1:]) }}
{% call plain_sum("batch", 0, problem.channels) %}
    {{ weights.load("batch", "column", "tap", "channel") }}
{% endcall %}
    {{ out.store("total", "batch", "row", "column") }}
{% endcall %}
