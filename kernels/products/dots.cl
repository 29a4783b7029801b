{% from "rows.cl" import each_row, sweep, joined with context %}
{% set w, own = rows.width, range(variant.rows) %}
{% set depth = code.number(problem.depth) %}
{% if line %}
{% set weight = weights.load("batch", "(uint)n / %d" % line, "own_column", "(uint)n %% %d" % line, width=w) %}
{% else %}
{% set weight = weights.load("batch", "own_column", "n", width=w) %}
{% endif %}
{% call(_) each_row() %}
    const int batch = {{ grid[0] }}, first = {{ grid[1] }} * {{ variant.rows }}, own_column = {{ grid[2] }};
{% if early %}
    // Constant weights arrive while a chain's earlier stage is still at work.
    {{ vector(w) }} kept[{{ held }}];
{% call sweep(0, depth, held) %}
    kept[step] = {{ weight }};
{% endcall %}
    await_inputs();
{% endif %}
{% for r in own %}
    const int row{{ r }} = min(first + {{ r }}, {{ problem.rows }} - 1);
    {{ out.fetch(r, "batch", "row%d" % r, "own_column") }}
    {{ vector(w) }} sum{{ r }}_{{ w }} = 0;
{% endfor %}
{% call sweep(0, depth, held) %}
    const {{ vector(w) }} weight = {{ "kept[step]" if early else weight }};
{% for r in own %}
    sum{{ r }}_{{ w }} = fma({{ source.load("batch", "row%d" % r, "n", width=w) }}, weight, sum{{ r }}_{{ w }});
{% endfor %}
{% endcall %}
{% for r in own %}
    {{ joined("sum%d_" % r, 1, "{0} + {1}") }}
    if (live && lane == 0 && first + {{ r }} < {{ problem.rows }}) {{ out.finish(r, "sum%d_" % r, "batch", "row%d" % r, "own_column") }}
{% endfor %}
{% endcall %}
