{# Stages in one launch, with a work-group for each core. Each has its own share of a stage's tiles,
   and then helps with the others'. It only waits for tiles that a running group has taken, so a
   single one could do all the work.

   The table has the number of stages, and for each its body, a count, and so many numbers: its
   tiles and its arguments. A number is a constant and the index of an extent to add.
   Counter 0 counts the groups that have left. A stage has one for its finished tiles, and one for
   the tiles taken from each share. #}
global uchar* const buffers[] = { {{ names("buffer", buffers) | join(", ") }} };
const int extents[] = { {{ names("extent", extents) | join(", ") }} };
const int stages = *table++;
// Extent 0 is zero. Were the compiler to know, it would name the local array within the bodies,
// and PoCL gives each work-group its own only within the entry point.
scratch += extent0;

for (int stage = 0; stage < stages; ++stage) {
    global int* const finished = counters + (1 + stage * {{ 1 + cores }}) * {{ spacing }};
    const int body = *table++, count = *table++;
    int numbers[{{ most_numbers }}];
#pragma unroll 1
    for (int n = 0; n < count; ++n, table += 2) numbers[n] = table[0] + extents[table[1]];
    const int tiles = numbers[0];
    __builtin_prefetch(finished + {{ (1 + cores) * spacing }} + (1 + tile) * {{ spacing }}, 1, 3);

#pragma unroll 1
    for (int turn = 0; turn < {{ cores }}; ++turn) {
        const int share = (tile + turn) % {{ cores }};
        const int first = (long)tiles * share / {{ cores }}, end = (long)tiles * (share + 1) / {{ cores }};
        global int* const taken = finished + (1 + share) * {{ spacing }};
        int done = 0;
        for (int own; (own = first + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < end; ++done)
            switch (body) {
{% for body in bodies %}
            case {{ loop.index0 }}:
                {{ body.name }}_stage(own, 0, tile, scratch
    {%- for kind in body.parameter_types %}
    {%- if "*" in kind %}, ({{ kind }})buffers[numbers[{{ loop.index }}]]{% else %}, numbers[{{ loop.index }}]{% endif %}
    {%- endfor %});
                break;
{% endfor %}
            }
        if (done && __atomic_add_fetch(finished, done, __ATOMIC_RELEASE) == tiles) break;
        if (__atomic_load_n(finished, __ATOMIC_RELAXED) == tiles) break;
    }

    // After so long, the awaited thread has lost its core. This one makes room, and that one goes on.
    int patience = stage + 1 < stages ? 1 << 22 : 0;
    while (patience && __atomic_load_n(finished, __ATOMIC_ACQUIRE) < tiles) --patience;
    if (!patience) break;
}

if (__atomic_add_fetch(counters, 1, __ATOMIC_ACQ_REL) == {{ cores }})
    for (int n = 0; n <= stages * {{ 1 + cores }}; ++n) counters[n * {{ spacing }}] = 0;
