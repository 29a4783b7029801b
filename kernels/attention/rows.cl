{# What the kernels share about a row of scores. Import it with context. #}

{# What to take off the scores, given their maximum. While all are masked, their weights stay 0. #}
{% macro shift(top, kind) %}({{ top }} == -INFINITY ? ({{ kind }})0 : {{ top }}){% endmacro %}

{# A weighted sum over the sum of its weights. #}
{% macro average(sum, weight, kind) -%}
{% set unwanted = {"masked": "%s == 0", "nan": "!(%s > 0)"}.get(problem.zeroed) %}
({% if unwanted %}{{ unwanted % weight }} ? ({{ kind }})0 : {% endif %}{{ sum }} * (1 / {{ weight }}))
{%- endmacro %}
