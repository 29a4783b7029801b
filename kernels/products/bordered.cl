{% from "items.cl" import each with context %}
{% set window = problem.window %}
{% call each() %}
    const int batch = {{ grid[0] }}, sample = {{ grid[1] }};
{% for axis in window[:-1] %}
    const int i{{ loop.index0 }} = {{ grid[2 + loop.index0] }} - {{ code.number(axis.before) }};
{% endfor %}
    for (int n = 0; n < {{ span }}; ++n) {
        const int i{{ window | length - 1 }} = {{ grid[-1] }} * {{ span }} + n - {{ code.number(window[-1].before) }};
        const bool inside = true{% for axis in window %} && (uint)i{{ loop.index0 }} < {{ axis.extent }}{% endfor %};
        for (int channel = 0; channel < {{ problem.channels }}; ++channel) {
            const float cell = inside ? {{ source.load("batch", "sample", *(names("i", window) + ["channel"])) }} : 0;
            {{ target.store("cell", "(item * %s + n) * %s + channel" % (code.number(span), code.number(problem.channels))) }}
        }
    }
{% endcall %}
