{% from "rows.cl" import assign, each_row, fetch, share, sweep with context %}
{# A NaN beats every number. #}
{% set beats = "(!({0} %s= {1}) && {1} == {1})" % worse %}
{% call(wide) each_row() %}
{% set suffix = wide if wide > 1 else "" %}
    {{ vector(wide) }} own;
    {{ assign("own", source, 0, wide) }}
    int{{ suffix }} position = 0;
{% call sweep(0, code.number(rows.length)) %}
    {{ fetch(source, wide, 0) }}
    const int{{ suffix }} better = {{ "!" ~ beats.format("own", "x") if last else beats.format("x", "own") }};
    own = better ? x : own;
    position = better ? (int{{ suffix }})n : position;
{% endcall %}
{% if rows.lanes > 1 %}
    {{ vector(1) }} best = own;
    {{ share("best", vector(1), beats.format("{1}", "{0}") ~ " ? {1} : {0}") }}
    if ({{ beats.format("best", "own") }}) position = {{ -1 if last else "INT_MAX" }};
    {{ share("position", "int", "max({0}, {1})" if last else "min({0}, {1})") }}
{% endif %}
    if (live && lane == 0) {{ out.store("convert_long%s(position)" % suffix, *rows.at(0), width=wide) }}
{% endcall %}
