{# Fills top_k.cl's `keys` and `places` on a CPU, where few of many win. The worst winner so far is
   at the top of a heap, and most vectors of the row have nothing that beats it. #}
{% set vector = source.type ~ heap_width %}
// No element loses to these.
for (int n = 0; n < {{ k }}; ++n) keys[n] = ~({{ key }})0, places[n] = ~0u;
{{ source.type }} bar = 0;
for (int first = 0; first < {{ length }}; first += {{ heap_width }}) {
    if (first >= {{ k }} && first + {{ heap_width }} <= {{ length }}
        && all({{ source.load("tile", "first", width=heap_width) }} {{ "<=" if largest else ">=" }} ({{ vector }})bar)) continue;
    for (int n = first; n < min(first + {{ heap_width }}, {{ length }}); ++n) {
        const {{ source.type }} x = {{ source.load("tile", "n") }};
        const {{ key }} key = {{ key_of.format("x") }};
        if (n >= {{ k }} && key >= keys[0]) continue;
        int hole = 0;
        for (int child = 1; child < {{ k }}; child = 2 * hole + 1) {
            const int other = min(child + 1, {{ k }} - 1);
            child += (keys[other] > keys[child]) | ((keys[other] == keys[child]) & (places[other] > places[child]));
            if (keys[child] < key || (keys[child] == key && places[child] < n)) break;
            keys[hole] = keys[child];
            places[hole] = places[child];
            hole = child;
        }
        keys[hole] = key;
        places[hole] = n;
    }
    if (first + {{ heap_width }} >= {{ k }}) bar = {{ source.load("tile", "places[0]") }};
}
