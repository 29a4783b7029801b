{% from "items.cl" import each with context %}
{% call each() %}
    const int {{ "top" if height > 1 else "row" }} = {{ grid[0] }}, first = {{ grid[1] }} * {{ run * width }};
{% if height > 1 %}
#pragma unroll 1
    for (int row = top * {{ height }}; row < min((top + 1) * {{ height }}, {{ code.number(rows) }}); ++row) {
    const int column = first;
{% elif run > 1 %}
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
