{% from "items.cl" import each with context %}
{% from "resample/pixels.cl" import pixel, each_channel with context %}
{% set real = source.type %}
{% call each() %}
    {{ pixel() }}
    const long image = {{ images.load("o0") }};
    const bool known = image >= 0 && image < {{ source.view.shape[0] }};
    if (!known) report_fault({{ fault.pointer }}, image);
    const int i0 = known ? image : 0;
{% for a in (2, 3) %}
{% set extent = source.view.shape[a] %}
    const {{ real }} start{{ a }} = {{ boxes.load("o0", 3 - a) }} * {{ scale }} - {{ "0.5f" if op.half_pixel else 0 }};
    const {{ real }} size{{ a }} = {{ boxes.load("o0", 5 - a) }} * {{ scale }} - {{ "0.5f" if op.half_pixel else 0 }} - start{{ a }};
    const {{ real }} bin{{ a }} = {{ "size%d" % a if op.half_pixel else "fmax(size%d, (%s)1)" % (a, real) }} / {{ op.bins[a - 2] }};
    const int samples{{ a }} = {{ op.samples or "convert_int_sat(ceil(bin%d))" % a }};
    const {{ real }} origin{{ a }} = start{{ a }} + o{{ a }} * bin{{ a }}, step{{ a }} = bin{{ a }} / samples{{ a }};
{% if op.samples %}
    const int first{{ a }} = 0, last{{ a }} = samples{{ a }};
{% else %}
    // Steps are over half a pixel here, so a huge box costs no more than the image.
    const int first{{ a }} = max(convert_int_sat((-1 - origin{{ a }}) / step{{ a }} - 2), 0);
    const int last{{ a }} = min((long)samples{{ a }}, first{{ a }} + 2l * {{ extent }} + 8);
{% endif %}
{% endfor %}
{% call each_channel() %}
    {{ vector }} value = {{ 0 if op.mode == "avg" else "-INFINITY" }};
    long counted = 0;
{% for a in (2, 3) %}
{% set extent = source.view.shape[a] %}
    for (int s{{ a }} = first{{ a }}; known && s{{ a }} < last{{ a }}; ++s{{ a }}) {
        {{ real }} at{{ a }} = origin{{ a }} + (s{{ a }} + 0.5f) * step{{ a }};
        if (!(at{{ a }} >= -1 && at{{ a }} <= {{ extent }})) continue;
        at{{ a }} = clamp(at{{ a }}, ({{ real }})0, ({{ real }}){{ extent - 1 }});
        const int base{{ a }} = at{{ a }};
{% endfor %}
        ++counted;
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
            const int i2 = min(base2 + corner / 2, {{ source.view.shape[2] - 1 }}), i3 = min(base3 + corner % 2, {{ source.view.shape[3] - 1 }});
            const {{ real }} weight = (corner / 2 ? at2 - base2 : 1 - (at2 - base2)) * (corner % 2 ? at3 - base3 : 1 - (at3 - base3));
            const {{ vector }} part = weight * {{ source.load(*walk.coordinates("i"), width=walk.width) }};
            value = {{ "value + part" if op.mode == "avg" else "fmax(value, part)" }};
        }
    }}
    const long all = samples2 > 0 && samples3 > 0 ? (long)samples2 * samples3 : 1;
{% if op.mode == "avg" %}
    value /= ({{ real }})all;
{% else %}
    if (counted < all) value = fmax(value, ({{ real }})0);
{% endif %}
{% endcall %}
{% endcall %}
