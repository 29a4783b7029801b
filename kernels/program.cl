{% include "prelude.cl" %}

// Marks where a body first needs the results of other launches, which only a chain waits for.
#define await_inputs()

{% for text in definitions %}
{{ text }}
{% endfor %}
{% for launch in launches %}

INLINE void {{ launch.name }}_tile(
    {{ (["const int tile", "const int thread", "local uchar* scratch"] + launch.parameters | list) | join(",\n    ") }}) {
{{ launch.body }}
}

kernel __attribute__((reqd_work_group_size({{ launch.threads }}, 1, 1))) {{ launch.attributes }}
void {{ launch.name }}({{ launch.parameters | join(", ") }}) {
{% if launch.local_bytes %}
    local uint4 scratch[{{ (launch.local_bytes + 15) // 16 }}] __attribute__((aligned({{ 1024 if device.ptx else 128 }})));
{% else %}
    local uint4* scratch = 0;
{% endif %}
    {{ launch.name }}_tile(get_group_id(0), get_local_id(0), (local uchar*)scratch
        {%- for parameter in launch.parameters %}, {{ parameter.split() | last }}{% endfor %});
}
{% endfor %}
