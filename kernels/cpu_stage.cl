{# A launch's body for a CPU's chain: a function of its own, with all the registers to itself.
   Several chains and pipelines may bring the same text into one program. #}
#ifndef has_{{ launch.name }}
#define has_{{ launch.name }}
#define await_inputs()
{% if launch.definitions %}
#ifndef has_definitions_{{ digest }}
#define has_definitions_{{ digest }}
{{ launch.definitions }}
#endif
{% endif %}

static __attribute__((noinline)) void {{ launch.name }}_stage(
    const int tile, const int thread, const int core, local uchar* scratch
    {%- for parameter in launch.parameters %}, {{ parameter }}{% endfor %}) {
{{ launch.body }}
}
#endif
