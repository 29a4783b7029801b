{# One tile. Each work-item counts its own run of the mask, and then lists that run. #}
const int share = ({{ length }} + {{ threads - 1 }}) / {{ threads }};
const int first = min(thread * share, {{ length }}), last = min(first + share, {{ length }});
int before = 0, total = 0;
{% if threads > 1 %}
local int* const counts = (local int*)scratch;
int own = 0;
for (int n = first; n < last; ++n) own += {{ mask.load("n") }} != 0;
counts[thread] = own;
barrier(CLK_LOCAL_MEM_FENCE);
for (int other = 0; other < {{ threads }}; ++other) {
    before += other < thread ? counts[other] : 0;
    total += counts[other];
}
{% endif %}
for (int n = first; n < last; ++n) {
    if ({{ mask.load("n") }}) {
        {{ positions.store("n", "before") }}
        ++before;
    }
}
{% if threads == 1 %}
total = before;
{% endif %}
for (int n = total + thread; n < {{ length }}; n += {{ threads }}) { {{ positions.store("0", "n") }} }
if (thread == 0) { {{ count.store("total") }} }
