{# Import it with context: it needs `problem` and its `source`. #}
{% from "window.cl" import each_tap with context %}

{# Declares `total`, the sum that defines the result of `sample` at the positions o0, o1... It takes
   the channels from `first` up to `stop`, and the block is the weight of a `tap` and a `channel`.
   `mending` is for a result that a faster method left infinite or NaN: that code is rarely run. #}
{% macro plain_sum(batch, first, stop, width=1, mending=false) %}
{% set weight = caller() %}
{{ source.type }}{{ width if width > 1 else "" }} total = 0;
{% call each_tap(problem.window, rolled=mending) %}
{% if mending %}
    if ({{ "all" if width > 1 else "" }}(isnan(total))) continue;
#pragma unroll 1
{% endif %}
    for (int channel = {{ first }}; channel < {{ stop }}; ++channel)
        total += {{ source.load(batch, "sample", *(names("i", problem.window) + ["channel"])) }} * {{ weight }};
{% endcall %}
{% endmacro %}
