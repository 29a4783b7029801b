{# An item walks the `serial` axes in order. Of its `owners` copies, each writes a different
   share of the positions. A `claim` is the last iteration that names a position. #}
{% from "items.cl" import each with context %}
{% call each() %}
{% for axis in parallel %}
    const int c{{ axis }} = {{ grid[loop.index0] }};
{% endfor %}
    for (int turn = 0; turn < {{ turns }}; ++turn) {
{% for axis in serial %}
        const int c{{ axis }} = {{ order[loop.index0] }};
{% endfor %}
{% for position in positions %}
        const int p{{ loop.index0 }} = {{ position }};
{% endfor %}
{% if owners > 1 %}
        if ((uint)({{ names("p", positions[:owned]) | join(" + ") }}) % {{ owners }} != {{ grid[-1] }}) continue;
{% endif %}
{% if source is none %}
        atomic_max({{ claims.pointer }} + {{ claims.offset(*at) }}, item);
{% else %}
{% if claims is not none %}
        if ({{ claims.load(*at) }} != item) continue;
{% endif %}
        const {{ target.type }} update = {{ source.load(*source_at) }};
{% if join %}
        const {{ target.type }} old = {{ target.load(*at) }}, joined = {{ join.format("old", "update") }};
{% endif %}
        {{ target.store("joined" if join else "update", *at) }}
{% endif %}
    }
{% endcall %}
