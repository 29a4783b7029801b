{% from "items.cl" import each with context %}
{% macro run(row, first, end) %}
for (int n = {{ first }}; n < {{ end }}; ++n) {
    const {{ total_type }} x = {{ source.load("n", row, width=width) }}, next = {{ join.format("total", "x") }};
    {{ out.store("total" if exclusive else "next", "n", row, width=width) }}
    total = next;
}
{% endmacro %}
{% if shared %}
// Each work-item has a stretch of the row, and starts from the total of the stretches before it.
const int span = ({{ length }} - 1) / {{ threads }} + 1, first = thread * span, end = min(first + span, {{ length }});
local {{ total_type }}* const totals = (local {{ total_type }}*)scratch;
{{ total_type }} total = {{ identity }};
for (int n = first; n < end; ++n) {
    const {{ total_type }} x = {{ source.load("n", "tile") }};
    total = {{ join.format("total", "x") }};
}
for (int apart = 1; apart < {{ threads }}; apart *= 2) {
    totals[thread] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (thread >= apart) total = {{ join.format("total", "totals[thread - apart]") }};
    barrier(CLK_LOCAL_MEM_FENCE);
}
totals[thread] = total;
barrier(CLK_LOCAL_MEM_FENCE);
total = thread ? totals[thread - 1] : {{ identity }};
{{ run("tile", "first", "end") }}
{% else %}
{% call each() %}
    {{ total_type }} total = {{ identity }};
    {{ run("item * %d" % width, 0, length) }}
{% endcall %}
{% endif %}
