{# Stages in one launch. A work-group draws a ticket, which names a stage and a share of its tiles.
   It only ever waits for lower tickets, whose holders are running already, so it cannot deadlock
   however few work-groups are resident. Counter 0 deals the tickets; counter s + 1 counts the
   finished tickets of stage s. #}
{% macro pick(members, values) -%}
{% if values | unique | list | length > 1 %}{% for number in members[:-1] %}stage == {{ number }} ? {{ values[loop.index0] }} : {% endfor %}{% endif %}{{ values[-1] }}
{%- endmacro %}
local int* drawn = (local int*)(scratch + {{ stage_bytes }});
if (thread == 0) *drawn = atomic_inc({{ counters }});
barrier(CLK_LOCAL_MEM_FENCE);
const int ticket = *drawn;
int stage = 0;
{% for link in links[1:] %}
stage += ticket >= {{ link.first }};
{% endfor %}

switch (stage) {
{% for name, members in bodies.items() %}
{% set own = [] %}{% for number in members %}{% set _ = own.append(links[number]) %}{% endfor %}
{% set launch = own[0].launch %}
{% for number in members %}case {{ number }}: {% endfor %}{
    const int first = {{ pick(members, own | map(attribute="first") | list) }};
    const int tickets = {{ pick(members, own | map(attribute="tickets") | list) }};
    const int tiles = {{ pick(members, own | map(attribute="tiles") | list) }};
    // One work-item watches each stage that this one waits for.
    const global int* gate = {{ counters }};
    int awaited = 0;
{% for number in members %}
{% for wait in links[number].waits %}
    if (stage == {{ number }} && thread == {{ loop.index0 }}) {
        gate += {{ (wait + 1) * spacing }};
        awaited = {{ links[wait].tickets }};
    }
{% endfor %}
{% endfor %}
{% if "await_inputs()" not in launch.body %}
    if (awaited) while (count_acquire(gate) < awaited);
    barrier(CLK_GLOBAL_MEM_FENCE);
{% endif %}
    for (int own = ticket - first; own < tiles; own += tickets) {
        if (thread < {{ launch.threads }}) {{ name }}_stage(own, thread, scratch, gate, awaited
{%- for kind in launch.parameter_types %},
            ({{ kind }})({{ pick(members, own | map(attribute="arguments") | map(attribute=loop.index0) | list) }})
{%- endfor %});
{% if not own | selectattr("repeats") | list %}
        break;
{% elif launch.local_bytes %}
        awaited = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
{% endif %}
    }
    break;
}
{% endfor %}
}
barrier(CLK_GLOBAL_MEM_FENCE);
if (thread == 0) count_release({{ counters }} + (stage + 1) * {{ spacing }});

// Once every stage is done nobody reads the counters, and the last ticket clears them.
if (ticket == {{ total }} - 1) {
    int awaited = 0;
{% for link in links %}
    if (thread == {{ loop.index }}) awaited = {{ link.tickets }};
{% endfor %}
    if (awaited) while (count_acquire({{ counters }} + thread * {{ spacing }}) < awaited);
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (thread <= {{ links | length }}) {{ counters }}[thread * {{ spacing }}] = 0;
}
