{# Runs its block for each tap of the window whose output positions are the variables o0, o1...
   The block sees the input positions i0, i1... and `tap`, and only runs where they are inside.
   An `eager` one always runs: it sees `inside`, and positions outside are replaced by 0.
   Import it with context. #}
{% macro each_tap(window, eager=false, rolled=false) %}
{% for axis in window %}
{% if rolled %}
#pragma unroll 1
{% elif axis.taps <= (5 if eager else 3) %}
#pragma unroll
{% endif %}
for (int t{{ loop.index0 }} = 0; t{{ loop.index0 }} < {{ axis.taps }}; ++t{{ loop.index0 }}) {
    int i{{ loop.index0 }} = o{{ loop.index0 }} * {{ axis.stride }} + t{{ loop.index0 }} * {{ axis.dilation }} - ({{ axis.before }});
    const bool inside{{ loop.index0 }} = (uint)i{{ loop.index0 }} < {{ axis.extent }};
    if (!inside{{ loop.index0 }}) {{ "i%d = 0" % loop.index0 if eager else "continue" }};
{% endfor %}
    const bool inside = {{ (names("inside", window) + ["true"]) | join(" & ") }};
    const int tap = {% for axis in window %}({% endfor %}0{% for axis in window %} * {{ axis.taps }} + t{{ loop.index0 }}){% endfor %};
{{ caller() }}
{% for axis in window %}}{% endfor %}

{% endmacro %}

{# Declares o0, o1... #}
{% macro positions(expressions) %}
{% for expression in expressions %}
const int o{{ loop.index0 }} = {{ expression }};
{% endfor %}
{% endmacro %}
