{# A tile takes `rows` samples through every step in one direction. A work-item computes `width`
   units of all gates at a time. Steps alternate between two copies of the hidden state. #}
{% set V = real ~ (width if width > 1 else "") %}
{% set cell = op.cell %}
const int direction = (uint)tile % {{ op.backward | length }}, first = (uint)tile / {{ op.backward | length }} * {{ rows }};
const bool backward = {{ per_direction(op.backward | map("int")) }};
{{ work.space }} {{ real }}* const memory = ({{ work.space }} {{ real }}*){{ work.start }};
{% macro state(part, unit) %}memory[(({{ part }}) * {{ rows }} + r) * {{ units }} + {{ unit }}]{% endmacro %}
{% macro held(part) %}(*({{ work.space }} {{ V }}*)&{{ state(part, "unit") }}){% endmacro %}
{% macro each_row() %}
#pragma unroll
for (int r = 0; r < {{ rows }}; ++r) { {{ caller() }} }
{% endmacro %}
{% macro each_unit(turning=false) %}
{% if turning and device.is_cpu %}
// Every other step goes backwards, and so starts with the weights that are still in the cache.
for (int done = 0; done < {{ units }}; done += {{ width }}) {
    const int unit = now ? {{ units - width }} - done : done;
    {{ caller() }}
}
{% else %}
for (int unit = thread * {{ width }}; unit < {{ units }}; unit += {{ threads * width }}) { {{ caller() }} }
{% endif %}
{% endmacro %}
{# Declares sum<gate>[row]: a part of the memory times the gates' weights. #}
{% macro multiply(part, all_gates) %}
{% for gates in all_gates | batch(gates_at_once) %}
{% for g in gates %}
{{ V }} sum{{ g }}[{{ rows }}];
{% call each_row() %}sum{{ g }}[r] = 0;{% endcall %}
{% endfor %}
#pragma unroll {{ 2 if device.is_cpu else 8 }}
for (int k = 0; k < {{ op.hidden }}; ++k) {
{% for g in gates %}
    const {{ V }} w{{ g }} = {{ weights.load("direction", "(uint)unit / %d" % block, "k", g, "(uint)unit %% %d" % block, width=width) }};
{% endfor %}
{% call each_row() %}
    const {{ V }} h = {{ state(part, "k") }};
{% for g in gates %}
    sum{{ g }}[r] = fma(h, w{{ g }}, sum{{ g }}[r]);
{% endfor %}
{% endcall %}
}
{% endfor %}
{% endmacro %}
{% macro input(gate) %}{{ projected.load("time[r]", "sample[r]", "direction", gate, "unit", width=width) }}{% endmacro %}
{% macro extra(number) %}{{ extras.load("direction", number, "unit", width=width) }}{% endmacro %}
{% macro activate(name, number, argument, clipped=true) %}
{{ V }} {{ name }} = {{ argument }};
{% if clip and clipped %}
{{ name }} = {{ name }} < -{{ clip }} ? ({{ V }})-{{ clip }} : {{ name }} > {{ clip }} ? ({{ V }}){{ clip }} : {{ name }};
{% endif %}
{{ name }} = {{ activation(number, name, V) }};
{% endmacro %}

int sample[{{ rows }}], length[{{ rows }}];
{% call each_row() %}
    sample[r] = min(first + r, {{ batch }} - 1);
{% if lengths %}
    const long given = {{ lengths.load("sample[r]") }};
    length[r] = clamp(given, 0l, (long){{ steps }});
    if (length[r] != given) report_fault({{ fault.pointer }}, given);
{% else %}
    length[r] = {{ steps }};
{% endif %}
{% call each_unit() %}
    {{ held(0) }} = {{ initial[0].load("sample[r]", "direction", "unit", width=width) }};
{% if cell == "lstm" %}
    {{ held(2) }} = {{ initial[1].load("sample[r]", "direction", "unit", width=width) }};
{% endif %}
{% endcall %}
{% endcall %}

for (int step = 0; step < {{ steps }}; ++step) {
    const int now = step & 1;
    int time[{{ rows }}];
{% call each_row() %}
    time[r] = backward && step < length[r] ? length[r] - 1 - step : step;
{% endcall %}
    {{ work.barrier }}
{% if cell == "gru" %}
    // The reset gate comes before the product, which so needs every unit's.
{% call each_unit() %}
    {{ multiply("now", [1]) }}
{% call each_row() %}
    {{ activate("reset", 0, "sum1[r] + " ~ input(1)) }}
    {{ held(2) }} = reset * {{ held("now") }};
{% endcall %}
{% endcall %}
    {{ work.barrier }}
{% endif %}
{% call each_unit(turning=true) %}
{% if cell == "gru" %}
    {{ multiply("now", [0]) }}
    {{ multiply(2, [2]) }}
{% else %}
    {{ multiply("now", range(op.gates)) }}
{% endif %}
{% call each_row() %}
    const {{ V }} old = {{ held("now") }};
{% if cell == "rnn" %}
    {{ activate("hidden", 0, "sum0[r] + " ~ input(0)) }}
{% elif cell == "lstm" %}
    const {{ V }} carried = {{ held(2) }};
    {{ activate("admit", 0, "sum0[r] + " ~ input(0) ~ (" + carried * " ~ extra(0) if extras else "")) }}
{% if op.coupled %}
    const {{ V }} keep = 1.0f - admit;
{% else %}
    {{ activate("keep", 0, "sum2[r] + " ~ input(2) ~ (" + carried * " ~ extra(2) if extras else "")) }}
{% endif %}
    {{ activate("candidate", 1, "sum3[r] + " ~ input(3)) }}
    const {{ V }} content = keep * carried + admit * candidate;
    {{ activate("emit", 0, "sum1[r] + " ~ input(1) ~ (" + content * " ~ extra(1) if extras else "")) }}
    {{ activate("squashed", 2, "content", false) }}
    {{ V }} hidden = emit * squashed;
    if (step < length[r]) {{ held(2) }} = content;
{% else %}
    {{ activate("keep", 0, "sum0[r] + " ~ input(0)) }}
{% if cell == "gru_linear" %}
    {{ activate("reset", 0, "sum1[r] + " ~ input(1)) }}
    sum2[r] = reset * (sum2[r]{{ " + " ~ extra(0) if extras else "" }});
{% endif %}
    {{ activate("candidate", 1, "sum2[r] + " ~ input(2)) }}
    {{ V }} hidden = (1.0f - keep) * candidate + keep * old;
{% endif %}
    {{ held("1 - now") }} = step < length[r] ? hidden : old;
    if (step >= length[r]) hidden = 0;
    if (first + r < {{ batch }}) { {{ outputs[0].store("hidden", "time[r]", "sample[r]", "direction", "unit", width=width) }} }
{% endcall %}
{% endcall %}
}

{% call each_row() %}
if (first + r >= {{ batch }}) continue;
{% call each_unit() %}
{% for out in outputs[1:] %}
    const {{ V }} last{{ loop.index }} = {{ held(code.number(steps) ~ " & 1" if loop.first else 2) }};
    {{ out.store("last" ~ loop.index, 0, "sample[r]", "direction", "unit", width=width) }}
{% endfor %}
{% endcall %}
{% endcall %}
