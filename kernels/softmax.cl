{% from "softmax_weight.cl" import weight_of %}
{% from "rows.cl" import each_row, fetch, put, sweep, total, width with context %}
{% set length = code.number(rows.length) %}
{% call(wide) each_row() %}
{% set values = vector(width(wide) | int) %}
{% if held %}
    {{ values }} kept[{{ held }}];
{% endif %}
{% call total("top", wide, "{0} < {1} ? {1} : {0}", "-INFINITY", 0, length, held) %}
    {{ fetch(source, wide, "-INFINITY") }}
    {{ "kept[step] = x;" if held else "" }}
{% endcall %}
{% if log %}
{# The maxima's weights of 1 are summed apart, or they would swallow a logarithm near 0. #}
{% call total("ties", wide, "{0} + {1}", 0, 0, length, held) %}
    {{ values ~ " x = kept[step];" if held else fetch(source, wide, "-INFINITY") }}
    x = x - top == 0 ? ({{ values }})1 : ({{ values }})0;
{% endcall %}
{% endif %}
{% call total("sum", wide, "{0} + {1}", 0, 0, length, held) %}
    {{ values ~ " x = kept[step];" if held else fetch(source, wide, "-INFINITY") }}
    x = {{ "x - top == 0 ? (%s)0 : " % values if log else "" }}{{ weight_of("x - top", values) }};
    {{ "kept[step] = x;" if held and not log else "" }}
{% endcall %}
    const {{ vector(wide) }} scale = {{ "log1p(ties - 1 + sum)" if log else "1 / sum" }};
{% call sweep(0, length, held) %}
    {{ values ~ " x = kept[step];" if held else fetch(source, wide, "-INFINITY") }}
    const {{ values }} y = {{ "x - top - scale" if log else "x * scale" if held else weight_of("x - top", values) ~ " * scale" }};
    {{ put(out, wide) }}
{% endcall %}
{% endcall %}
