{# exp(x) for x <= 0: the weight of a score that lies that far below its row's maximum. #}
{% macro weight_of(x, kind) -%}
{% if kind.startswith("float") %}decay_{{ kind }}(({{ x }}) * M_LOG2E_F){% else %}exp({{ x }}){% endif %}
{%- endmacro %}
