{% from "items.cl" import each with context %}
{% from "window.cl" import each_tap, positions with context %}
{% set width, pixels, line, outer = variant.width, variant.pixels, window[-1], window[:-1] %}
{% set vector = "float" ~ (width if width > 1 else "") %}
{% call each() %}
    const int sample = {{ grid[0] }}, channel = {{ grid[-1] }} * {{ width }};
    {{ positions(grid[1:-2]) }}
    const int first = {{ grid[-2] }} * {{ pixels }};
    const int start = first * {{ line.stride }} - ({{ line.before }});
{% for pixel in range(pixels) %}
    {{ vector }} sum{{ pixel }} = 0;
{% endfor %}
{% call each_tap(outer) %}
{% if line.taps <= 7 %}
    // Neighbouring pixels share most of their inputs, so each is loaded once.
{% set cells = [] %}
{% for t in range(line.taps) %}
    const {{ vector }} weight{{ t }} = {{ weights.load("tap * %d + %d" % (line.taps, t), "channel", width=width) }};
{% for pixel in range(pixels) %}
{% set cell = pixel * line.stride + t * line.dilation %}
{% if cell not in cells %}
{% set _ = cells.append(cell) %}
    const {{ vector }} cell{{ cell }} = (uint)(start + {{ cell }}) < {{ line.extent }}
        ? {{ source.load("sample", *(names("i", outer) + ["start + %d" % cell, 0, "channel"]), width=width) }} : 0;
{% endif %}
    sum{{ pixel }} = fma(cell{{ cell }}, weight{{ t }}, sum{{ pixel }});
{% endfor %}
{% endfor %}
{% else %}
    for (int t = 0; t < {{ line.taps }}; ++t) {
        const {{ vector }} weight = {{ weights.load("tap * %d + t" % line.taps, "channel", width=width) }};
{% for pixel in range(pixels) %}
        {
            const int at = start + {{ pixel * line.stride }} + t * {{ line.dilation }};
            if ((uint)at < {{ line.extent }})
                sum{{ pixel }} = fma({{ source.load("sample", *(names("i", outer) + ["at", 0, "channel"]), width=width) }}, weight, sum{{ pixel }});
        }
{% endfor %}
    }
{% endif %}
{% endcall %}
{% for pixel in range(pixels) %}
    if (first + {{ pixel }} < {{ line.outputs }})
        {{ out.store("sum%d" % pixel, "sample", *(names("o", outer) + ["first + %d" % pixel, 0, "channel"]), width=width) }}
{% endfor %}
{% endcall %}
