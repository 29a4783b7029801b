{% from "items.cl" import each with context %}
{% macro index(letter) -%}
0{% for axis, place in layout.digits(letter) %} + a{{ axis }} * {{ place }}{% endfor %}
{%- endmacro %}
{% call each() %}
{% for position in positions[:-1] %}
    const int a{{ loop.index0 }} = {{ position }};
{% endfor %}
    for (int n = 0; n < {{ span }}; ++n) {
        const int a{{ positions | length - 1 }} = {{ positions[-1] }} * {{ span }} + n;
        const int g = {{ index("g") }}, o = {{ index("o") }};
{% if layout.digits("r") %}
        const uint r = {{ index("r") }};
        const int k = r / {{ totals[3] }}, i = r % {{ totals[3] }};
{% else %}
        const int k = {{ index("k") }}, i = {{ index("i") }};
{% endif %}
        const bool real = g < {{ totals[0] }} && o < {{ totals[1] }} && k < {{ totals[2] }} && i < {{ totals[3] }};
        const {{ target.type }} weight = real ? {{ weights.load("g", "o", "k", "i") }} : 0;
        {{ target.store("weight", "item * %d + n" % span) }}
    }
{% endcall %}
