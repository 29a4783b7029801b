{# The weights of neighbouring groups, as the blocks on the diagonal of one group's. #}
{% from "items.cl" import each with context %}
{% call each() %}
    const int column = {{ grid[1] }}, channel = {{ grid[3] }};
    const int block = column / {{ problem.columns }};
    const int group = {{ grid[0] }} * {{ groups }} + block;
    const {{ target.type }} weight = block != channel / {{ problem.channels }} ? 0
        : {{ weights.load("group", "column %% %d" % problem.columns, grid[2], "channel %% %d" % problem.channels) }};
    {{ target.store("weight", "item") }}
{% endcall %}
