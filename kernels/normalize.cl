{% from "rows.cl" import each_row, fetch, put, sweep, total, width with context %}
{% set length = code.number(rows.length) %}
{% call(wide) each_row() %}
{% set values = vector(width(wide) | int) %}
{% if held %}
    {{ values }} kept[{{ held }}];
{% endif %}
{% if held == 1 %}
    // The scale and the bias arrive while the row is being summed.
    const int early = min(lane * {{ rows.stride // rows.lanes }}, {{ length }} - {{ rows.stride // rows.lanes }});
    {{ out.fetch("early", *rows.at("early"), width=width(wide) | int) }}
{% endif %}
{% if centre %}
{% call total("mean", wide, "{0} + {1}", 0, 0, length, held) %}
    {{ fetch(source, wide, 0) }}
    {{ "kept[step] = x;" if held else "" }}
{% endcall %}
    mean /= {{ length }};
{% else %}
    const {{ vector(wide) }} mean = 0;
{% endif %}
    // A second pass, since the mean of squares less the squared mean would cancel.
{% call total("squares", wide, "{0} + {1}", 0, 0, length, held) %}
    {{ values ~ " x = kept[step];" if held and centre else fetch(source, wide, "mean") }}
    {{ "kept[step] = x;" if held and not centre else "" }}
    x = (x - mean) * (x - mean);
{% endcall %}
    const {{ vector(wide) }} scale = rsqrt(squares / {{ length }} + {{ epsilon }});
{% call sweep(0, length, held) %}
    {{ values ~ " x = kept[step];" if held else fetch(source, wide, 0) }}
    const {{ values }} y = (x - mean) * scale;
    {{ put(out, wide, "early" if held == 1 else "") }}
{% endcall %}
{% endcall %}
