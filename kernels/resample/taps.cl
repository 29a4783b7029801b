{# Sums the taps around a position. For each moving axis a, the block `positions` declares the
   position's whole part `base<a>` and, unless the filter is "nearest", its `fraction<a>`. #}
{% from "items.cl" import each with context %}
{% from "resample/pixels.cl" import pixel, each_channel with context %}
{% set real = source.type %}
{% set weighted = filter.kind != "nearest" %}
{% call each() %}
    {{ pixel() }}
    bool outside = false;
{% block positions %}{% endblock %}
{% call each_channel() %}
    {{ vector }} value = {{ 0 if weighted else fill }};
{% if normalised %}
    {{ real }} total = 0;
{% endif %}
    if (outside) value = {{ fill }};
    else
{% for taps in axes %}
{% set a, extent = taps.axis, source.view.shape[taps.axis] %}
{% if not taps.stretched %}
#pragma unroll
{% endif %}
    for (int t{{ a }} = {{ 1 - taps.reach if weighted else 0 }}; t{{ a }} <= {{ taps.reach }}; ++t{{ a }}) {
        int i{{ a }} = base{{ a }} + t{{ a }};
{% if filter.edges in ("constant", "exclude") %}
        if ((uint)i{{ a }} >= {{ extent }}) continue;
{% elif filter.edges == "edge" %}
        i{{ a }} = clamp(i{{ a }}, 0, {{ extent - 1 }});
{% else %}
        if ((uint)i{{ a }} >= {{ extent }}) {
{% if filter.edges == "wrap" %}
            i{{ a }} = (i{{ a }} % {{ extent }} + (long){{ extent }}) % {{ extent }};
{% else %}
{% set repeats = 1 if filter.edges == "symmetric" else 0 %}
            const long period = max(2 * (long){{ extent - 1 + repeats }}, 1l), phase = (i{{ a }} % period + period) % period;
            i{{ a }} = min(phase, period - {{ repeats }} - phase);
{% endif %}
        }
{% endif %}
{% if weighted %}
        const {{ real }} d{{ a }} = fabs(t{{ a }} - fraction{{ a }}){% if taps.stretched %} * (({{ real }}){{ taps.shrink[0] }} / {{ taps.shrink[1] }}){% endif %};
        const {{ real }} w{{ a }} = {% if not loop.first %}w{{ loop.previtem.axis }} * {% endif %}(
{% if filter.kind == "linear" %}
            d{{ a }} < 1 ? 1 - d{{ a }} : 0);
{% else %}
            d{{ a }} < 1 ? (({{ cubic }} + 2) * d{{ a }} - ({{ cubic }} + 3)) * d{{ a }} * d{{ a }} + 1
            : d{{ a }} < 2 ? {{ cubic }} * (d{{ a }} - 1) * (d{{ a }} - 2) * (d{{ a }} - 2) : 0);
{% endif %}
{% endif %}
{% endfor %}
        value {% if weighted %}+= w{{ axes[-1].axis }} *{% else %}={% endif %} {{ source.load(*walk.coordinates("i"), width=walk.width) }};
{% if normalised %}
        total += w{{ axes[-1].axis }};
{% endif %}
    {{ "}" * axes | length }}
{% if normalised %}
    if (total != 0) value /= total;
{% endif %}
{% endcall %}
{% endcall %}
