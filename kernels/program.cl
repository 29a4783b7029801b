{% include "prelude.cl" %}

{% if device.ptx %}
{% include "tf32.cl" %}

{% endif %}
{% for text in definitions %}
{{ text }}
{% endfor %}
{% if stages %}
// In a chain, a body marks where it first needs earlier stages' results. No pointer is `restrict`,
// which would let loads move ahead of that, or through a cache that other groups' writes miss.
#define await_inputs() { if (awaited) while (count_acquire(gate) < awaited); barrier(CLK_GLOBAL_MEM_FENCE); }
{% for launch in stages %}

{% if launch.threads < chain_threads %}
#define barrier(fences) partial_barrier({{ launch.threads }})
{% endif %}
INLINE void {{ launch.name }}_stage(
    const int tile, const int thread, local uchar* scratch, const global int* gate, const int awaited
    {%- for parameter in launch.parameters %}, {{ parameter | replace(" restrict", "") }}{% endfor %}) {
{{ launch.body }}
}
#undef barrier
{% endfor %}
#undef await_inputs
{% endif %}
#define await_inputs()
{% for launch in launches %}

INLINE void {{ launch.name }}_tile(const int tile, const int thread, local uchar* scratch
    {%- for parameter in launch.parameters %}, {{ parameter }}{% endfor %}) {
{{ launch.body }}
}

kernel __attribute__((reqd_work_group_size({{ launch.threads }}, 1, 1))) {{ launch.attributes }}
void {{ launch.name }}({{ launch.parameters | join(", ") }}) {
{% if launch.local_bytes %}
    local uint4 scratch[{{ (launch.local_bytes + 15) // 16 }}] __attribute__((aligned({{ 1024 if device.ptx else 128 }})));
{% else %}
    local uint4* scratch = 0;
{% endif %}
{% if launch.resident and device.ptx %}
    resident_groups({{ launch.resident }});
{% endif %}
    {{ launch.name }}_tile(get_group_id(0), get_local_id(0), (local uchar*)scratch
        {%- for parameter in launch.parameters %}, {{ parameter.split() | last }}{% endfor %});
}
{% endfor %}
