{# A block of sums in a CPU's registers, for the Vectors variant `block`. Import it with context. #}
{% set rows, panels, vectors = range(block.rows), range(block.panels), range(block.vectors) %}
{% set vector = "float" ~ block.width %}

{% macro clear_sums() %}
{% for r in rows %}
{% for p in panels %}
{{ vector }} {% for v in vectors %}sum{{ r }}_{{ p }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endfor %}
{% endmacro %}

{# Adds `length` cells of run0, run1... times the weights at panel0, panel1..., which it advances.
   With a `pace`, it also prefetches from `ahead` on, that many bytes for each cell. #}
{% macro add_products(length, stride=1, pace=none) %}
{% set unrolled = 1 %}
{% set step = 1 if stride is integer and stride == 1 else code.number(stride, "stride") %}
#pragma unroll 1
for (long outer = 0; outer < {{ code.number(length, "length") }}; outer += {{ unrolled }})
#pragma unroll
for (int inner = 0; inner < {{ unrolled }}; ++inner) {
    const long k = outer + inner;
{% if pace %}
    __builtin_prefetch(ahead, 0, 2);
    ahead += {{ pace }};
{% endif %}
{% for p in panels %}
{% for v in vectors %}
    const {{ vector }} weight{{ p }}_{{ v }} = panel{{ p }}[{{ v }}];
{% endfor %}
    panel{{ p }} += {{ block.vectors }};
{% endfor %}
{% for r in rows %}
    const {{ vector }} cell{{ r }} = run{{ r }}[k * {{ step }}];
{% for p in panels %}
{% for v in vectors %}
    sum{{ r }}_{{ p }}_{{ v }} = fma(cell{{ r }}, weight{{ p }}_{{ v }}, sum{{ r }}_{{ p }}_{{ v }});
{% endfor %}
{% endfor %}
{% endfor %}
}
{% endmacro %}

{# Assigns the sums to `target`, a format of the row and the vector's number. #}
{% macro spill_sums(target) %}
{% for r in rows %}
{% for p in panels %}
{% for v in vectors %}
{{ target % (r, p * block.vectors + v) }} = sum{{ r }}_{{ p }}_{{ v }};
{% endfor %}
{% endfor %}
{% endfor %}
{% endmacro %}
