{% from "items.cl" import each with context %}
{% from "window.cl" import each_tap, positions with context %}
{% set place = code.unravel("row", problem.row_shape) %}
{% call each() %}
    const int batch = {{ grid[0] }}, row = {{ grid[1] }}, column = {{ grid[2] }};
    const int sample = {{ place[0] }};
    {{ positions(place[1:]) }}
    {{ source.type }} sum = 0;
{% call each_tap(problem.window) %}
    for (int channel = 0; channel < {{ problem.channels }}; ++channel)
        sum += {{ source.load("batch", "sample", *(names("i", problem.window) + ["channel"])) }}
            * {{ weights.load("batch", "column", "tap", "channel") }};
{% endcall %}
    {{ out.store("sum", "batch", "row", "column") }}
{% endcall %}
