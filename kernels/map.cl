{% from "items.cl" import each with context %}
{% call each() %}
    const int row = {{ grid[0] }}, first = {{ grid[1] }} * {{ run * width }};
{% if run > 1 %}
#pragma unroll 1
    for (int column = first; column < min(first + {{ run * width }}, {{ columns }}); column += {{ width }}) {
{% else %}
    {
    const int column = first;
{% endif %}
{% if ragged %}
    if (column + {{ width }} > {{ columns }}) {
        for (int last = column; last < {{ columns }}; ++last) {{ out.store("", "row", "last") }}
        continue;
    }
{% endif %}
    {{ out.store("", "row", "column", width=width) }}
    }
{% endcall %}
