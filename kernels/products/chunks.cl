{% from "items.cl" import each with context %}
{% set share = chunk // pixels %}
{% call each() %}
    const int outer = {{ grid[0] }};
    float cells[{{ chunk }}];
#pragma unroll
    for (int n = 0; n < {{ chunk }}; ++n) {
        const int position = {{ grid[1] }} * {{ pixels }} + n / {{ share }} - {{ lead }};
        const int channel = {{ grid[2] }} * {{ chunk }} + n % {{ share }};
        cells[n] = (uint)position < {{ positions }} && channel < {{ channels }} ? {{ source.load("outer", "position", "channel") }} : 0;
    }
    const float{{ chunk }} whole = (float{{ chunk }})({% for n in range(chunk) %}cells[{{ n }}]{{ "" if loop.last else ", " }}{% endfor %});
    {{ target.store("whole", "item", 0, width=chunk) }}
{% endcall %}
