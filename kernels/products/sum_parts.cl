{% from "items.cl" import each with context %}
{% set vector = "float" ~ (width if width > 1 else "") %}
{% call each() %}
    const int batch = {{ grid[0] }}, row = {{ grid[1] }}, column = {{ grid[2] }} * {{ width }};
    {{ out.fetch("early", "batch", "row", "column", width=width) }}
    {{ vector }} sum = 0;
#pragma unroll 4
    for (int split = 0; split < {{ splits }}; ++split)
        sum += {{ parts.load("split", "batch", "row", "column", width=width) }};
    {{ out.finish("early", "sum", "batch", "row", "column", width=width) }}
{% endcall %}
