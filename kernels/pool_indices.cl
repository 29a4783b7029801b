{% from "items.cl" import each with context %}
{% call each() %}
    const int sample = {{ grid[0] }}, channel = {{ grid[1] }};
    {{ source.type }} best = 0;
    int place = -1;
{% for axis in window %}
    for (int t{{ loop.index0 }} = 0; t{{ loop.index0 }} < {{ axis.taps }}; ++t{{ loop.index0 }}) {
        const int i{{ loop.index0 }} = {{ grid[loop.index + 1] }} * {{ axis.stride }} + t{{ loop.index0 }} * {{ axis.dilation }} - ({{ axis.before }});
        if ((uint)i{{ loop.index0 }} >= {{ axis.extent }}) continue;
{% endfor %}
        const {{ source.type }} cell = {{ source.load(*at) }};
        if (place < 0 || cell > best || (cell != cell && best == best)) {
            best = cell;
            place = {{ numbering.load(*at) }};
        }
    {% for axis in window %}}{% endfor %}

    {{ out.store("place", *grid) }}
{% endcall %}
