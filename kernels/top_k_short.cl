{# For short rows: each element counts those that come before it. #}
{% from "items.cl" import each with context %}
{% call each() %}
    const int row = {{ grid[0] }}, n = {{ grid[1] }};
    const {{ source.type }} x = {{ source.load("row", "n") }};
    const {{ key }} key = {{ key_of.format("x") }};
    int rank = 0;
    for (int rival = 0; rival < {{ length }}; ++rival) {
        const {{ source.type }} y = {{ source.load("row", "rival") }};
        const {{ key }} other = {{ key_of.format("y") }};
        rank += (other < key) | ((other == key) & (rival < n));
    }
    if (rank >= {{ k }}) continue;
    {{ values.store("x", "row", "rank") }}
    {{ indices.store("n", "row", "rank") }}
{% endcall %}
