{% from "rows.cl" import each_row, fetch, total with context %}
{% call(wide) each_row() %}
{% if span %}
    const int first = chunk * {{ span }}, end = min(first + {{ span }}, {{ rows.length }});
{% else %}
    const int first = 0, end = {{ rows.length }};
{% endif %}
{% call total("joined", wide, join, identity, "first", "end") %}
    {{ fetch(source, wide, identity) }}
    x = {{ prepare.format("x") }};
{% endcall %}
{% if divisor is not none %}
    joined /= ({{ vector(1) }})({{ divisor }});
{% endif %}
    if (live && lane == 0) {{ out.store("convert_%s%s(joined)" % (own, wide if wide > 1 else ""), *rows.at("chunk"), width=wide) }}
{% endcall %}
