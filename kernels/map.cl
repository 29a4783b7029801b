{% from "items.cl" import each with context %}
{% call each() %}
    const int row = {{ grid[0] }}, column = {{ grid[1] }} * {{ width }};
{% if ragged %}
    if (column + {{ width }} > {{ columns }}) {
        for (int last = column; last < {{ columns }}; ++last) {{ out.store("", "row", "last") }}
        continue;
    }
{% endif %}
    {{ out.store("", "row", "column", width=width) }}
{% endcall %}
