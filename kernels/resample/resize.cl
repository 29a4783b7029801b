{% extends "resample/taps.cl" %}
{% block positions %}
{% for line in lines %}
{% set a, real = line.axis, source.type if filter.kind != "nearest" else "float" %}
{% if region %}
    const {{ region.type }} start{{ a }} = {{ region.load(0, a) }}, end{{ a }} = {{ region.load(1, a) }};
    const {{ region.type }} at{{ a }} = {{ line.extent - 1 }} * ({{ line.outputs }} > 1
        ? start{{ a }} + (end{{ a }} - start{{ a }}) * o{{ a }} / {{ line.outputs - 1 }} : (start{{ a }} + end{{ a }}) / 2);
    outside |= !(at{{ a }} >= 0 && at{{ a }} <= {{ line.extent - 1 }});
    const int whole{{ a }} = outside ? 0 : (int)at{{ a }}, divisor{{ a }} = 1;
    const {{ region.type }} rest{{ a }} = at{{ a }} - whole{{ a }};
{% else %}
    // Integers keep ties exact. No position lies below -1, so adding 1 makes the division a floor.
    const {{ integer }} divisor{{ a }} = 2 * ({{ integer }}){{ line.over }};
    const {{ integer }} at{{ a }} = (2 * ({{ integer }})o{{ a }} + {{ line.output_shift }}) * {{ line.times }} + (({{ integer }}){{ line.input_shift }} + 2) * {{ line.over }};
    const int whole{{ a }} = (int)((u{{ integer }})at{{ a }} / divisor{{ a }}) - 1;
    const {{ integer }} rest{{ a }} = at{{ a }} - (whole{{ a }} + 1) * divisor{{ a }};
{% endif %}
{% if filter.kind != "nearest" %}
    const int base{{ a }} = whole{{ a }};
    const {{ real }} fraction{{ a }} = ({{ real }})rest{{ a }} / divisor{{ a }};
{% elif line.rounding == "floor" %}
    const int base{{ a }} = whole{{ a }};
{% elif line.rounding == "ceil" %}
    const int base{{ a }} = whole{{ a }} + (rest{{ a }} > 0);
{% else %}
    const int base{{ a }} = whole{{ a }} + (2 * rest{{ a }} {{ ">=" if line.rounding == "round_prefer_ceil" else ">" }} divisor{{ a }});
{% endif %}
{% endfor %}
{% endblock %}
