{# A tile selects one row's winners, digit by digit or with a heap, and then sorts them. Ties go to
   the lower position, so a position counts as the last digits of its key, and all keys differ. #}
local int* const counts = (local int*)scratch;
local int* const sums = counts + 256;
local int* const winners = sums + 16;
{{ work.space }} {{ key }}* const keys = ({{ work.space }} {{ key }}*){{ work.start }};
{{ work.space }} uint* const places = ({{ work.space }} uint*)(keys + {{ k }});
{% set sync = "barrier(CLK_LOCAL_MEM_FENCE);" if threads > 1 else "" %}
{% macro increment(cell) %}{{ "atomic_inc(&%s)" % cell if threads > 1 else "%s++" % cell }}{% endmacro %}
{% macro each_key() %}
{% if threads > 1 %}
#pragma unroll 4
{% endif %}
for (int n = thread; n < {{ length }}; n += {{ threads }}) {
    const {{ source.type }} x = {{ source.load("tile", "n") }};
    const {{ key }} key = {{ key_of.format("x") }};
    {{ caller() }}
}
{% endmacro %}

{% if heap_width %}
{% include "top_k_heap.cl" %}

{% else %}
// The digits of the last winner that are known, and how many winners share them.
{{ key }} key_mask = 0, key_digits = 0;
uint place_mask = 0, place_digits = 0;
int wanted = {{ k }}, matching = {{ length }};
for (int shift = {{ key_bits + 24 }}; matching > wanted; shift -= 8) {
    for (int n = thread; n < 256; n += {{ threads }}) counts[n] = 0;
    {{ sync }}
{% call each_key() %}
    if ((key & key_mask) == key_digits && (n & place_mask) == place_digits)
        {{ increment("counts[(shift >= 32 ? key >> (shift - 32) : n >> shift) & 255]") }};
{% endcall %}
    {{ sync }}
    for (int part = thread; part < 16; part += {{ threads }}) {
        int sum = 0;
        for (int n = 0; n < 16; ++n) sum += counts[part * 16 + n];
        sums[part] = sum;
    }
    {{ sync }}
    uint digit = 0;
    for (; sums[digit / 16] < wanted; digit += 16) wanted -= sums[digit / 16];
    for (; counts[digit] < wanted; ++digit) wanted -= counts[digit];
    matching = counts[digit];
    if (shift >= 32) {
        key_mask |= ({{ key }})255 << (shift - 32);
        key_digits |= ({{ key }})digit << (shift - 32);
    } else {
        place_mask |= 255u << shift;
        place_digits |= digit << shift;
    }
    {{ sync }}
}

if (thread == 0) *winners = 0;
{{ sync }}
{% call each_key() %}
    if ((key & key_mask) < key_digits || ((key & key_mask) == key_digits && (n & place_mask) <= place_digits)) {
        const int slot = {{ increment("winners[0]") }};
        keys[slot] = key;
        places[slot] = n;
    }
{% endcall %}
{{ work.barrier }}
{% endif %}

int unsorted = {{ k }};
{% if threads == 1 and not heap_width %}
// Scores that a threshold has masked all tie for the last place, and are in order as they lie.
{{ key }} last = 0;
for (int n = 0; n < {{ k }}; ++n) last = max(last, keys[n]);
unsorted = 0;
for (int n = 0; n < {{ k }}; ++n) {
    places[unsorted] = places[n];
    keys[unsorted] = keys[n];
    unsorted += keys[n] != last;
}
int filled = unsorted;
{% call each_key() %}
    if (key == last && filled < {{ k }}) places[filled++] = n;
{% endcall %}
{% endif %}

// A bitonic network whose exchanges all go one way, so that any count of keys will do.
for (uint run = 1; run < unsorted; run *= 2) {
    for (uint apart = run; apart; apart /= 2) {
        for (uint pair = thread; ; pair += {{ threads }}) {
            const uint low = pair + (pair & -apart), high = low ^ (apart == run ? 2 * run - 1 : apart);
            if (low >= unsorted) break;
            if (high >= unsorted) continue;
            const {{ key }} a = keys[low], b = keys[high];
            const uint a_place = places[low], b_place = places[high];
            const uint swap = ((b < a) | ((b == a) & (b_place < a_place))) ? low ^ high : 0;
            keys[low ^ swap] = a;
            keys[high ^ swap] = b;
            places[low ^ swap] = a_place;
            places[high ^ swap] = b_place;
        }
        {{ work.barrier }}
    }
}

for (int rank = thread; rank < {{ k }}; rank += {{ threads }}) {
    const int n = places[rank];
    const {{ source.type }} x = {{ source.load("tile", "n") }};
    {{ values.store("x", "tile", "rank") }}
    {{ indices.store("n", "tile", "rank") }}
}
