{% from "products/patches.cl" import dx, dy, locate_patch, transform_cells, transform_results with context %}
{% from "products/registers.cl" import add_products, clear_sums, spill_sums, vector with context %}
{% set line = block.columns // width %}
const int base = (uint)tile * {{ tile_patches }}, count = min({{ tile_patches }}, {{ patches.count }} - base);
{% if space == "private" %}
{{ vector }} room[{{ room_bytes // (4 * width) }}];
{% endif %}
{{ space }} float* const cells = ({{ space }} float*){{ "room" if space == "private" else "scratch" }};
{{ space }} {{ vector }}* const sums = ({{ space }} {{ vector }}*)(cells + {{ patches.points * cell_pitch }});

#pragma unroll 1
for (int n = 0; n < count; ++n) {
    {{ locate_patch("base + n") }}
#pragma unroll 1
    for (int channel = 0; channel < {{ problem.channels }}; channel += {{ width }}) {
{% call(point, value) transform_cells() %}
        *({{ space }} {{ vector }}*)(cells + ({{ point }}) * {{ cell_pitch }} + n * {{ problem.channels }} + channel) = {{ value }};
{% endcall %}
    }
}

// A last block is filled up, so that it multiplies no stray denormals.
for (int n = count; n % {{ block.rows }}; ++n)
    for (int point = 0; point < {{ patches.points }}; ++point)
#pragma unroll 1
        for (int channel = 0; channel < {{ problem.channels }}; channel += {{ width }})
            *({{ space }} {{ vector }}*)(cells + point * {{ cell_pitch }} + n * {{ problem.channels }} + channel) = 0;

{% if prefetch %}
// While the core multiplies, this tile's results and the next one's cells come into its cache.
int coming[{{ tile_patches }}], going[{{ tile_patches }}];
for (int n = 0; n < {{ tile_patches }}; ++n) {
    {
        {{ locate_patch("min(base + %d + n, %s - 1)" % (tile_patches, code.number(patches.count))) }}
        coming[n] = {{ source.offset(0, "sample", "y - %s" % code.number(problem.window[0].before), "x - %s" % code.number(problem.window[1].before), 0) }};
    }
    {{ locate_patch("base + min(n, count - 1)") }}
    going[n] = {{ out.target.offset(0, "sample", "y", "x", 0) }};
}
{% endif %}

#pragma unroll 1
for (int panel = 0; panel < {{ problem.columns }}; panel += {{ block.columns }}) {
#pragma unroll 1
    for (int point = 0; point < {{ patches.points }}; ++point) {
{% if prefetch %}
{% set wide, lines, panels = patches.outputs[1], -(-block.columns // 16), -(-problem.columns // block.columns) %}
{# Only a narrow result leaves room for them in the first cache. #}
{% set level = 3 if problem.columns <= 32 else 2 %}
{% set result_lines = patches.outputs[0] * wide * lines %}
{% set shares = range(-(-result_lines // patches.points)) %}
        // Each point asks for its own cell of a patch, and for its share of the results.
        const global {{ source.stored_type }}* const cell = {{ source.pointer }}
            + {{ source.offset(0, 0, "(uint)point / %d * %d" % (patches.filters[1].points, dy), "(uint)point %% %d * %d" % (patches.filters[1].points, dx), "panel / %d * 16" % block.columns) }};
{% for n in shares %}
        const uint line{{ n }} = (uint)(point * {{ shares | length }} + {{ n }}) * {{ result_lines }} / {{ patches.points * shares | length }};
        const global {{ out.target.stored_type }}* const result{{ n }} = {{ out.target.pointer }}
            + {{ out.target.offset(0, 0, "line%d / %d * %d" % (n, wide * lines, dy), "line%d / %d %% %d * %d" % (n, lines, wide, dx), "panel + line%d %% %d * 16" % (n, lines)) }};
{% endfor %}
{% macro ask(patch) %}
{% for n in shares %}
__builtin_prefetch(result{{ n }} + going[{{ patch }}], 1, {{ level }});
{% endfor %}
{% for channel in range(0, problem.channels, 16 * panels) %}
__builtin_prefetch(cell + coming[{{ patch }}] + {{ channel }}, 0, {{ level }});
{% endfor %}
{% endmacro %}
{% endif %}
{% if pace %}
        // The next weights arrive from a farther cache while these are used.
        const bool wraps = point == {{ patches.points - 1 }};
        const global char* ahead = (const global char*)({{ weights.pointer }}
            + {{ weights.offset("wraps ? 0 : point + 1", "(panel + wraps * %d) / %d" % (block.panel, block.panel), 0, 0) }});
{% endif %}
#pragma unroll 1
        for (int first = 0; first < count; first += {{ block.rows }}) {
            const global float* panel0 = {{ weights.pointer }} + {{ weights.offset("point", "panel / %d" % block.panel, 0, 0) }};
{% for r in range(block.rows) %}
            const {{ space }} float* run{{ r }} = cells + point * {{ cell_pitch }} + (first + {{ r }}) * {{ problem.channels }};
{% endfor %}
            {{ clear_sums() }}
{% if prefetch %}
{% if problem.channels >= 8 * block.rows %}
            // Row by row, since a core stalls when too many lines are on their way.
#pragma unroll 1
            for (long r = 0, k = 0; r < {{ block.rows }}; ++r) {
                {{ ask("first + r") }}
                const long stop = min(k + {{ -(-problem.channels // block.rows) }}, (long){{ problem.channels }});
                {{ add_products("stop", pace=pace, resumed=true) }}
            }
{% else %}
#pragma unroll
            for (long r = 0; r < {{ block.rows }}; ++r) { {{ ask("first + r") }} }
            {{ add_products(problem.channels, pace=pace) }}
{% endif %}
{% else %}
            {{ add_products(problem.channels, pace=pace) }}
{% endif %}
            {{ space }} {{ vector }}* made = sums + point * {{ sum_pitch // width }} + first * {{ line }};
            {{ spill_sums("made[%%d * %d + %%d]" % line) }}
        }
    }
#pragma unroll 1
    for (int n = 0; n < count; ++n) {
        {{ locate_patch("base + n") }}
#pragma unroll 1
        for (int v = 0; v < min({{ line }}, ({{ problem.columns }} - panel) / {{ width }}); ++v) {
            const int column = panel + v * {{ width }};
{% call(point) transform_results() %}
            sums[({{ point }}) * {{ sum_pitch // width }} + n * {{ line }} + v]
{% endcall %}
        }
    }
}
