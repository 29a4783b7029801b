{# A block of sums in a CPU's registers, for the Vectors variant `block`. Import it with context. #}
{% set rows, panels, vectors = range(block.rows), range(block.panels), range(block.vectors) %}
{% set vector, paired, lanes = "float" ~ block.width, block.terms == 2, block.width * block.terms %}
{% set operand = "short16" if paired else vector %}

{% macro clear_sums() %}
{% for r in rows %}
{% for p in panels %}
{{ vector }} {% for v in vectors %}sum{{ r }}_{{ p }}_{{ v }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}
{% endfor %}
{% endmacro %}

{# Adds `length` cells of run0, run1... times the `weights` at panel0, panel1..., which it advances.
   With a `pace`, it also prefetches from `ahead` on, that many bytes for each cell.
   A `resumed` sum goes on from the variable k, up to the variable that `length` names. #}
{% macro add_products(length, stride=1, pace=none, resumed=false) %}
{% set step = 1 if stride is integer and stride == 1 else code.number(stride, "stride") %}
// Unrolled, a large block's loads are scheduled so early that its sums leave the registers.
#pragma unroll {{ 2 if block.rows * block.panels * block.vectors <= 8 and length is integer and length % 2 == 0 else 1 }}
for ({{ "" if resumed else "long k = 0" }}; k < {{ length if resumed else code.number(length, "length") }}; k += {{ block.terms }}) {
{% if pace %}
{% for at in range(0, pace if pace is integer else 1, 64) %}
    __builtin_prefetch(ahead + {{ at }}, 0, 2);
{% endfor %}
    ahead += {{ pace }};
{% endif %}
{% for p in panels %}
{% for v in vectors %}
    const {{ operand }} weight{{ p }}_{{ v }} = {{ weights.load_from("panel%d + %d" % (p, v * lanes), lanes) }};
{% endfor %}
    panel{{ p }} += {{ block.panel * block.terms }};
{% endfor %}
{% for r in rows %}
{% if paired %}
    const {{ operand }} cell{{ r }} = as_short16((int8)*(const global int*)(run{{ r }} + k));
{% else %}
    const {{ operand }} cell{{ r }} = run{{ r }}[k * {{ step }}];
{% endif %}
{% for p in panels %}
{% for v in vectors %}
    sum{{ r }}_{{ p }}_{{ v }} = {{ "add_pairs" if paired else "fma" }}(cell{{ r }}, weight{{ p }}_{{ v }}, sum{{ r }}_{{ p }}_{{ v }});
{% endfor %}
{% endfor %}
{% endfor %}
}
{% endmacro %}

{# Until then, sums of pairs hold the bits of integers. #}
{% macro finish_sums() %}
{% for r in rows if paired %}
{% for p in panels %}
{% for v in vectors %}
sum{{ r }}_{{ p }}_{{ v }} = convert_float8(as_int8(sum{{ r }}_{{ p }}_{{ v }}));
{% endfor %}
{% endfor %}
{% endfor %}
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
