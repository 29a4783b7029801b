{% from "items.cl" import each with context %}
{% from "window.cl" import each_tap, positions with context %}
{% set vector = source.type ~ (width if width > 1 else "") %}
{% call each() %}
    const int sample = {{ grid[0] }}, channel = {{ grid[-1] }} * {{ width }};
    {{ positions(grid[1:-1]) }}
    {{ vector }} pooled = {{ lowest if pool.mode == "max" else 0 }};
{% call each_tap(window) %}
    const {{ vector }} cell = {{ source.load("sample", *(names("i", window) + ["channel"]), width=width) }};
{% if pool.mode == "max" %}
    pooled = (pooled < cell || cell != cell) ? cell : pooled;
{% else %}
    pooled += cell;
{% endif %}
{% endcall %}
{% if pool.mode == "average" %}
    int count = 1;
{% for axis in window %}
    {
        int inside = 0;
        for (int t = 0; t < {{ axis.taps }}; ++t) {
            const int at = o{{ loop.index0 }} * {{ axis.stride }} + t * {{ axis.dilation }} - {{ axis.before }};
            inside += {% if pool.count_padding %}at < {{ axis.extent + axis.after }}{% else %}(uint)at < {{ axis.extent }}{% endif %};
        }
        count *= inside;
    }
{% endfor %}
    pooled /= ({{ source.type }})max(count, 1);
{% endif %}
    {{ out.store("pooled", "sample", *(names("o", window) + ["channel"]), width=width) }}
{% endcall %}
