{# Finds the cells of an implicit GEMM's left matrix in the source. Import it with context:
   it needs `problem`, its `source` and the variable `batch`. #}

{# Declares where the window of a row starts, and that cell's offset. #}
{% macro locate(tag, row) %}
{% set place = code.unravel(row, problem.row_shape, "rows") %}
{% for axis in problem.window %}
const int start{{ tag }}_{{ loop.index0 }} = {{ place[loop.index] }} * {{ axis.stride }} - {{ code.number(axis.before, ("before", loop.index)) }};
{% endfor %}
const int corner{{ tag }} = {{ source.offset("batch", place[0], *(names("start%s_" % tag, problem.window) + [0])) }};
{% endmacro %}

{# Declares t0, t1..., how far into the window the k-th cell of a row lies, and its `shift`. #}
{% macro cell_at(k) %}
{% set place = code.unravel(k, problem.window | map(attribute="taps") | list + [problem.channels]) %}
{% for axis in problem.window %}
const int t{{ loop.index0 }} = {{ place[loop.index0] }} * {{ axis.dilation }};
{% endfor %}
const int shift = {{ source.offset(0, 0, *(names("t", problem.window) + [place[-1]])) }};
{% endmacro %}

{# Loops over the taps, as t0, t1... #}
{% macro each_tap() %}
{% for axis in problem.window %}
#pragma unroll 1
for (int t{{ loop.index0 }} = 0; t{{ loop.index0 }} < {{ axis.taps * axis.dilation }}; t{{ loop.index0 }} += {{ axis.dilation }})
{% endfor %}
{
    const int shift = {{ source.offset(0, 0, *(names("t", problem.window) + [0])) }};
{{ caller() }}
}
{% endmacro %}

{# Whether t0, t1... of a located row lie in the source. #}
{% macro inside(tag) -%}
(1{% for axis in problem.window %}{% if axis.padded %} & ((uint)(start{{ tag }}_{{ loop.index0 }} + t{{ loop.index0 }}) < {{ code.number(axis.extent, ("extent", loop.index)) }}){% endif %}{% endfor %})
{%- endmacro %}
