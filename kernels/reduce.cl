{% from "items.cl" import each with context %}
{% call each() %}
    {{ source.type }} total = {{ "-INFINITY" if kind == "max" else 0 }};
    for (int n = 0; n < {{ length }}; ++n) {
        const {{ source.type }} x = {{ source.load("item", "n") }};
        total = {{ "max(total, x)" if kind == "max" else "total + x" }};
    }
{% if kind == "mean" %}
    total /= {{ length }};
{% endif %}
    {{ out.store("total", "item") }}
{% endcall %}
