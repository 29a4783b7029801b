{# The bodies of a CPU's chain. Each is a function of its own, with all the registers to itself. #}
#define await_inputs()
{% for text in definitions %}
{{ text }}
{% endfor %}
{% for body in bodies %}

static __attribute__((noinline)) void {{ body.name }}_stage(const int tile, const int thread, local uchar* scratch
    {%- for parameter in body.parameters %}, {{ parameter }}{% endfor %}) {
{{ body.body }}
}
{% endfor %}
