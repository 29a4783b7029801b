{% from "products/gather.cl" import cell_at, inside, locate with context %}
{% from "products/quads.cl" import store_quads with context %}
{% set shape = variant.shape %}
{% set quads, across, down = shape.depth // 4, shape.columns // shape.own_columns, shape.rows // shape.own_rows %}
{% set own_rows, own_quads = range(shape.own_rows), range(shape.own_columns // 4) %}
{% set cell_count, weight_count = shape.rows * quads, shape.depth * shape.columns // 4 %}
{% set cell_loads, weight_loads = range(-(-cell_count // threads)), range(-(-weight_count // threads)) %}
{# A stage holds the cells by row, each a quad longer to spread over the banks, then the weights. #}
{% set pitch, line = quads + 1, shape.columns // 4 %}
{% set stage = shape.rows * pitch + weight_count %}

{# Loads the step at `k` into registers. What lies outside is loaded from a safe place. #}
{% macro fetch(k) %}
{% for n in cell_loads %}
{% if whole_quads %}
    {
        const int at = {{ k }} + quad{{ n }} * 4;
        {{ cell_at("at") }}
        real{{ n }} = (at < end) & {{ inside(n) }};
        cells{{ n }} = {{ source.load_at("real%d ? corner%d + shift : 0" % (n, n), 4) }};
    }
{% else %}
{% for lane in range(4) %}
    {
        const int at = {{ k }} + quad{{ n }} * 4 + {{ lane }};
        {{ cell_at("at") }}
        cells{{ n }}.s{{ lane }} = (at < end) & {{ inside(n) }} ? {{ source.load_at("corner%d + shift" % n) }} : 0;
    }
{% endfor %}
{% endif %}
{% endfor %}
{% for n in weight_loads %}
    weights{{ n }} = {{ weights.load("batch", "min(%s + level%d, end - 1)" % (k, n), "weight_column", width=4) }};
{% endfor %}
{% endmacro %}

{% macro stash(k) %}
{% for n in cell_loads %}
{% if (n + 1) * threads > cell_count %}
    if (thread < {{ cell_count - n * threads }})
{% endif %}
    staged[place{{ n }} * {{ pitch }} + quad{{ n }}] = {% if whole_quads %}!real{{ n }} ? (float4)0 : {% endif %}cells{{ n }};
{% endfor %}
{% for n in weight_loads %}
{% if (n + 1) * threads > weight_count %}
    if (thread < {{ weight_count - n * threads }})
{% endif %}
    staged[{{ shape.rows * pitch + n * threads }} + thread] = {% if not whole_steps %}{{ k }} + level{{ n }} >= end ? (float4)0 : {% endif %}weights{{ n }};
{% endfor %}
{% endmacro %}

const int part = {{ grid[0] }}, top = {{ grid[1] }} * {{ shape.rows }}, left = {{ grid[2] }} * {{ shape.columns }};
{% if span is none %}
const int batch = part, begin = 0, end = {{ problem.depth }};
{% else %}
const int batch = (uint)part % {{ problem.batches }};
const int begin = (uint)part / {{ problem.batches }} * {{ span }}, end = min(begin + {{ span }}, {{ problem.depth }});
{% endif %}

// Neighbouring work-items load neighbours in memory.
{% for n in cell_loads %}
{% set index = "((uint)thread + %d)" % (n * threads) %}
{% if along_rows %}
const int place{{ n }} = {{ index }} % {{ shape.rows }}, quad{{ n }} = {{ index }} / {{ shape.rows }};
{% else %}
const int place{{ n }} = {{ index }} / {{ quads }}, quad{{ n }} = {{ index }} % {{ quads }};
{% endif %}
{{ locate(n, "min(top + place%d, %s - 1)" % (n, code.number(problem.rows))) }}
float4 cells{{ n }};
bool real{{ n }};
{% endfor %}
const int weight_column = min(left + (int)((uint)thread % {{ line }}) * 4, ({{ problem.columns }} - 1) & -4);
{% for n in weight_loads %}
const int level{{ n }} = (uint)thread / {{ line }} + {{ n * threads // line }};
float4 weights{{ n }};
{% endfor %}

// A work-item's rows and quads are interleaved with the others'. Each slice sums part of a step.
const int x = (uint)thread % {{ across }}, y = (uint)thread / {{ across }} % {{ down }};
const int slice = {{ "(uint)thread / %d" % (across * down) if shape.slices > 1 else 0 }};
{% for r in own_rows %}
float4 {% for q in own_quads %}sum{{ r }}_{{ q }} = 0{{ ";" if loop.last else ", " }}{% endfor %}

{% endfor %}

local float4* const stages = (local float4*)scratch;
{{ fetch("begin") }}
#pragma unroll 1
for (int k = begin, turn = 0; k < end; k += {{ shape.depth }}, turn ^= {{ stage }}) {
    // Two stages take turns, so one barrier is enough. It also keeps compilers from delaying
    // the next step's loads until after the arithmetic that should hide them.
    local float4* staged = stages + turn;
    {{ stash("k") }}
    if (k + {{ shape.depth }} < end) {
        {{ fetch("k + %d" % shape.depth) }}
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const local float4* my_cells = staged + y * {{ pitch }} + slice;
    const local float4* my_weights = staged + {{ shape.rows * pitch }} + slice * {{ 4 * line }} + x;
#pragma unroll
    for (int quad = 0; quad < {{ quads }}; quad += {{ shape.slices }}) {
{% for r in own_rows %}
        const float4 a{{ r }} = my_cells[{{ r * down * pitch }} + quad];
{% endfor %}
{% for lane in range(4) %}
{% for q in own_quads %}
        const float4 b{{ lane }}_{{ q }} = my_weights[quad * {{ 4 * line }} + {{ lane * line + q * across }}];
{% endfor %}
{% for r in own_rows %}
        {% for q in own_quads %}sum{{ r }}_{{ q }} += a{{ r }}.s{{ lane }} * b{{ lane }}_{{ q }}; {% endfor %}

{% endfor %}
{% endfor %}
    }
}

{% set sums, places = [], [] %}
{% if shape.slices == 1 %}
{% for r in own_rows %}
{% for q in own_quads %}
{% set _ = sums.append("sum%d_%d" % (r, q)), places.append(("top + y + %d" % (r * down), "left + (x + %d) * 4" % (q * across))) %}
{% endfor %}
{% endfor %}
{% else %}
barrier(CLK_LOCAL_MEM_FENCE);
{% for r in own_rows %}
{% for q in own_quads %}
stages[(slice * {{ shape.rows }} + y + {{ r * down }}) * {{ line }} + x + {{ q * across }}] = sum{{ r }}_{{ q }};
{% endfor %}
{% endfor %}
barrier(CLK_LOCAL_MEM_FENCE);
{% set count = shape.rows * line %}
{% for first in range(0, count, threads) %}
float4 total{{ first }} = 0;
#pragma unroll
for (int s = 0; s < {{ shape.slices }}; ++s) total{{ first }} += stages[s * {{ count }} + ((uint)thread + {{ first }}) % {{ count }}];
{% set row = "top + (int)((uint)thread / %d) + %d" % (line, first // line) %}
{% set _ = sums.append("total%d" % first), places.append((row if count >= threads else "thread < %d ? %s : INT_MAX" % (count, row), "left + (int)((uint)thread %% %d) * 4" % line)) %}
{% endfor %}
{% endif %}
{{ store_quads(sums, places) }}
