{# A tile walks one class's boxes, best first, a box for each work-item at a time. Each is tested
   against all boxes kept so far, and then they take turns to join those. #}
{% set vector = "float" ~ (width if width > 1 else "") %}
{% set sides = ["top", "left", "bottom", "right"] %}
{% macro test_against(slot) %}
{
#pragma OPENCL FP_CONTRACT OFF
{% for side in sides %}
    const {{ vector }} other_{{ side }} = {{ "vload%d(0, %ss + %s)" % (width, side, slot) if width > 1 else "%ss[%s]" % (side, slot) }};
{% endfor %}
    const {{ vector }} high = min(other_bottom, bottom) - max(other_top, top);
    const {{ vector }} wide = min(other_right, right) - max(other_left, left);
    if ({{ "any" if width > 1 else "" }}((high > 0) & (wide > 0))) {
        const {{ vector }} both = high * wide;
        const {{ vector }} either = (other_bottom - other_top) * (other_right - other_left) + area - both;
        alive &= !{{ "any" if width > 1 else "" }}((high > 0) & (wide > 0) & (both / either > threshold));
    }
}
{% endmacro %}
{% for side in sides %}
{{ work.space }} float* const {{ side }}s = ({{ work.space }} float*){{ work.start }} + {{ loop.index0 }} * {{ room }};
{% endfor %}
local int* const joined = (local int*)scratch;
const float threshold = {{ threshold.load() }};
const long limit = {{ limit.load() }};
const int count = {{ candidates.load("tile") }};

for (int n = thread; n < {{ length }}; n += {{ threads }}) { {{ keep.store("0", "tile", "n") }} }
int kept = 0;
for (int first = 0; first < count && kept < limit; first += {{ threads }}) {
    const int n = min(first + thread, count - 1);
    int alive = first + thread < count;
{% for side in sides %}
    const float {{ side }} = {{ boxes.load("tile", "n", loop.index0) }};
{% endfor %}
    const float area = (bottom - top) * (right - left);
    for (int slot = 0; alive && slot < kept; slot += {{ width }}) {{ test_against("slot") }}
    for (int turn = 0; turn < {{ threads }}; ++turn) {
        if (thread == turn) {
            *joined = alive && kept < limit;
            if (*joined) {
{% for side in sides %}
{% if width > 1 %}
                if (kept % {{ width }} == 0) vstore{{ width }}(({{ vector }})0, 0, {{ side }}s + kept);  // Empty boxes overlap nothing.
{% endif %}
                {{ side }}s[kept] = {{ side }};
{% endfor %}
                {{ keep.store("1", "tile", "n") }}
            }
        }
        {{ work.barrier }}
        const int added = *joined;
{% if threads > 1 %}
        if (added && thread > turn) {{ test_against("kept") }}
{% endif %}
        kept += added;
        {{ work.barrier }}
    }
}
