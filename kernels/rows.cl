{# Walks the rows that ops/rows.py describes. Import it with context.

   In these macros `wide` is how many rows an item has, and a step's vector has `width(wide)`
   elements. A `join` is a snippet that makes one value of {0} and {1}. #}

{% set uses = [] %}
{% macro width(wide) %}{{ wide if rows.across else rows.width }}{% endmacro %}

{# Runs its block, which is given `wide`, for each item. It sees `chunk`, `row`, `column` and
   `lane`. A work-item that is not `live` only keeps the others company at barriers. #}
{% macro each_row() %}
{% if threads == 1 %}
for (int item = tile * {{ rows.items }}, items_end = min(item + {{ rows.items }}, {{ item_count }}); item < items_end; ++item) {
    const int lane = 0, live = 1;
{% else %}
{
{% if rows.across %}
    const int lane = (uint)thread / {{ rows.items }}, wanted = tile * {{ rows.items }} + (uint)thread % {{ rows.items }};
{% else %}
    const int lane = (uint)thread % {{ rows.lanes }}, wanted = tile * {{ rows.items }} + (uint)thread / {{ rows.lanes }};
{% endif %}
    const int live = wanted < {{ item_count }}, item = live ? wanted : 0;
{% endif %}
    const int chunk = {{ place[0] }}, row = {{ place[1] }};
    int column = {{ place[2] }} * {{ rows.width }};
{% if rows.across and rows.ragged %}
    if (column + {{ rows.width }} > {{ rows.extents[2] }}) {
        for (; column < {{ rows.extents[2] }}; ++column) { {{ caller(1) }} }
        continue;
    }
{% endif %}
{{ caller(rows.width if rows.across else 1) }}
}
{% endmacro %}

{# Runs its block for each of this lane's positions `n` in [first, end), counting them in `step`.
   With `steps`, which must be enough, a GPU unrolls the loop and keeps arrays in registers. #}
{% macro sweep(first, end, steps=0) %}
{% set start = "%s + lane * %d" % (first, rows.stride // rows.lanes) %}
{% if steps and not device.is_cpu %}
#pragma unroll
for (int step = 0; step < {{ steps }}; ++step) {
    const int n = {{ start }} + step * {{ rows.stride }};
    if (n < {{ end }}) { {{ caller() }} }
}
{% else %}
{% if not device.is_cpu %}
#pragma unroll 4
{% endif %}
for (int step = 0, n = {{ start }}; n < {{ end }}; ++step, n += {{ rows.stride }}) {
{{ caller() }}
}
{% endif %}
{% endmacro %}

{# Sets `variable` to the source's `w` elements at a position. #}
{% macro assign(variable, source, position, w=1) %}
{% set statements, last = source.evaluate("in", "", w) %}
{ {{ source.fetch("in", *rows.at(position), width=w) }} {{ statements }} {{ variable }} = convert_{{ vector(w) }}({{ last }}); }
{% endmacro %}

{# Declares `x`: the source's vector at `n`, with `padding` past the end of the row. #}
{% macro fetch(source, wide, padding) %}
{% set w = width(wide) | int %}
{{ vector(w) }} x;
{% if rows.ragged and not rows.across %}
if (n + {{ w }} > {{ rows.length }}) {
    {{ vector(1) }} cells[{{ w }}];
    vstore{{ w }}(({{ vector(w) }})({{ padding }}), 0, cells);
    for (int i = 0; n + i < {{ rows.length }}; ++i) {{ assign("cells[i]", source, "n + i") }}
    x = vload{{ w }}(0, cells);
} else
{% endif %}
{{ assign("x", source, "n", w) }}
{% endmacro %}

{# Writes the vector `y` at `n`. `tag` names operands that were fetched before. #}
{% macro put(out, wide, tag="") %}
{% set w = width(wide) | int %}
{% if rows.ragged and not rows.across %}
if (n + {{ w }} > {{ rows.length }}) {
    {{ vector(1) }} cells[{{ w }}];
    vstore{{ w }}(y, 0, cells);
    for (int i = 0; n + i < {{ rows.length }}; ++i) {{ out.store("cells[i]", *rows.at("n + i")) }}
} else
{% endif %}
if (live) {{ out.finish(tag, "y", *rows.at("n"), width=w) if tag else out.store("y", *rows.at("n"), width=w) }}
{% endmacro %}

{# Joins the variable `name` over an item's lanes, and gives each of them the result. #}
{% macro share(name, kind, join) %}
{% if rows.lanes > 1 and device.ptx and kind == "float" and not rows.across %}
{
#pragma unroll
    for (int reach = {{ [rows.lanes, 32] | min // 2 }}; reach; reach >>= 1) {
        const float other = swap_lanes({{ name }}, reach);
        {{ name }} = {{ join.format(name, "other") }};
    }
{% if rows.lanes > 32 %}
    // Each use has cells of its own, which saves a barrier.
    local float* cells = (local float*)scratch + {{ uses | length * 8 }};
{% set _ = uses.append(name) %}
    if (thread % 32 == 0) cells[thread / 32] = {{ name }};
    barrier(CLK_LOCAL_MEM_FENCE);
    cells += (thread - lane) / 32;
    {{ name }} = cells[0];
#pragma unroll
    for (int warp = 1; warp < {{ rows.lanes // 32 }}; ++warp) {{ name }} = {{ join.format(name, "cells[warp]") }};
{% endif %}
}
{% elif rows.lanes > 1 %}
{
    local {{ kind }}* cells = (local {{ kind }}*)(scratch + 128);
    const int apart = {{ rows.items if rows.across else 1 }};
    cells[thread] = {{ name }};
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int reach = {{ rows.lanes // 2 }}; reach; reach >>= 1) {
        if (lane < reach) {
            const {{ kind }} other = cells[thread + reach * apart];
            cells[thread] = {{ name }} = {{ join.format(name, "other") }};
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    {{ name }} = cells[thread - lane * apart];
    barrier(CLK_LOCAL_MEM_FENCE);
}
{% endif %}
{% endmacro %}

{# Declares `name`: the join of the vector `name`+width over its elements and the item's lanes. #}
{% macro joined(name, wide, join) %}
{% set w = width(wide) | int %}
{% for half in (8, 4, 2, 1) if wide <= half < w %}
const {{ vector(half) }} {{ name }}{{ half }} = {{ join.format("%s%d.lo" % (name, 2 * half), "%s%d.hi" % (name, 2 * half)) }};
{% endfor %}
{{ vector(wide) }} {{ name }} = {{ name }}{{ wide }};
{{ share(name, vector(wide), join) }}
{% endmacro %}

{# Declares `name`: for each of the item's rows, the join of every `x` that the block declares.
   A long row is joined in blocks, so that a sum's error does not grow with its length. #}
{% macro total(name, wide, join, identity, first, end, steps=0) %}
{% set w = width(wide) | int %}
{% set block = caller %}
{{ vector(w) }} {{ name }}{{ w }} = ({{ vector(w) }})({{ identity }});
{% if steps %}
{% call sweep(first, end, steps) %}
{{ block() }}
{{ name }}{{ w }} = {{ join.format(name ~ w, "x") }};
{% endcall %}
{% else %}
for (int from = {{ first }}; from < {{ end }}; from += {{ 128 * rows.stride }}) {
    const int until = min(from + {{ 128 * rows.stride }}, {{ end }});
    {{ vector(w) }} part = ({{ vector(w) }})({{ identity }});
{% call sweep("from", "until") %}
{{ block() }}
part = {{ join.format("part", "x") }};
{% endcall %}
    {{ name }}{{ w }} = {{ join.format(name ~ w, "part") }};
}
{% endif %}
{{ joined(name, wide, join) }}
{% endmacro %}
