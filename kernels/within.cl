{% from "items.cl" import each with context %}
{% call each() %}
const long given = {{ source.load("item") }};
// The steps after this one still run, so they get a value that is safe.
const {{ source.type }} safe = clamp(given, (long){{ code.number(low) }}, (long){{ code.number(high) }});
if (safe != given) report_fault({{ fault.pointer }}, given);
{{ target.store("safe", "item") }}
{% endcall %}
