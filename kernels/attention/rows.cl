{# What the kernels share about a row of scores. Import it with context. #}

{# The end of the keys that the queries up to `last` see. #}
{% macro keys_end(last) -%}
{% if problem.causal is none %}{{ problem.keys }}{% else %}min({{ problem.keys }}, {{ last }} + 1 + {{ code.number(problem.causal) }}){% endif %}
{%- endmacro %}

{# What to take off the scores, given their maximum. While all are masked, their weights stay 0. #}
{% macro shift(top, kind) %}({{ top }} == -INFINITY ? ({{ kind }})0 : {{ top }}){% endmacro %}

{# A weighted sum over the sum of its weights. #}
{% macro average(sum, weight, kind) -%}
{% set unwanted = {"masked": "%s == 0", "nan": "!(%s > 0)"}.get(problem.zeroed) %}
({% if unwanted %}{{ unwanted % weight }} ? ({{ kind }})0 : {% endif %}{{ sum }} * (1 / {{ weight }}))
{%- endmacro %}
