{% from "rows.cl" import assign, each_row, fetch, share, sweep with context %}
{# A NaN beats every number. #}
{% set beats = "({0} %s {1} || ({0} != {0} && {1} == {1}))" % comparison %}
{% call(wide) each_row() %}
    {{ vector(1) }} own;
    {{ assign("own", source, 0) }}
    int position = 0;
{% call sweep(0, code.number(rows.length)) %}
    {{ fetch(source, 1, 0) }}
    if ({{ "!" ~ beats.format("own", "x") if last else beats.format("x", "own") }}) own = x, position = n;
{% endcall %}
    {{ vector(1) }} best = own;
    {{ share("best", vector(1), beats.format("{1}", "{0}") ~ " ? {1} : {0}") }}
    if ({{ beats.format("best", "own") }}) position = {{ -1 if last else "INT_MAX" }};
    {{ share("position", "int", "max({0}, {1})" if last else "min({0}, {1})") }}
    if (live && lane == 0) {{ out.store("position", *rows.at(0)) }}
{% endcall %}
