{% extends "resample/taps.cl" %}
{% block positions %}
{% for taps in axes %}
{% set a, extent, real = taps.axis, source.view.shape[taps.axis], points.type %}
    {{ real }} at{{ a }} = {{ points.load("o0", *(names("o", source.view.shape)[2:] + [loop.revindex0])) }};
{% if units == "corners" %}
    at{{ a }} = (at{{ a }} + 1) / 2 * {{ extent - 1 }};
{% elif units == "edges" %}
    at{{ a }} = ((at{{ a }} + 1) * {{ extent }} - 1) / 2;
{% endif %}
    // Far positions and NaN must still convert to an int.
    at{{ a }} = fmin(fmax(at{{ a }}, ({{ real }})-{{ far }}), ({{ real }}){{ far }});
    const int base{{ a }} = {{ "rint" if filter.kind == "nearest" else "floor" }}(at{{ a }});
{% if filter.kind != "nearest" %}
    const {{ source.type }} fraction{{ a }} = at{{ a }} - base{{ a }};
{% endif %}
{% endfor %}
{% endblock %}
