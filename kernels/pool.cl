{% from "sliding.cl" import slide with context %}
{% call(step, sum, operand, tap) slide(lowest if pool.mode == "max" else "0") %}
{% if step == "add" and pool.mode == "max" %}
{% if source.type != "float" %}
{{ sum }} = {{ sum }} < {{ operand }} || {{ operand }} != {{ operand }} ? {{ operand }} : {{ sum }};
{% else %}
{{ sum }} = max_with_nan{{ variant.width }}({{ sum }}, {{ operand }});
{% endif %}
{% elif step == "add" %}
{{ sum }} += {{ operand }};
{% elif pool.mode == "average" %}
int count = 1;
{% for axis in window %}
{
    int cells = 0;
    for (int t = 0; t < {{ axis.taps }}; ++t) {
        const int at = {{ operand if loop.last else "o%d" % loop.index0 }} * {{ axis.stride }} + t * {{ axis.dilation }} - {{ code.number(axis.before) }};
        cells += {% if pool.count_padding %}at < {{ axis.extent + axis.after }}{% else %}(uint)at < {{ axis.extent }}{% endif %};
    }
    count *= cells;
}
{% endfor %}
{{ sum }} *= 1 / ({{ source.type }})max(count, 1);
{% endif %}
{% endcall %}
