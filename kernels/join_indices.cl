{% from "items.cl" import each with context %}
{% call each() %}
    const int row = item / {{ tables }}, table = item % {{ tables }};
    const int position = {{ ranges.load("table", 0) }} + checked_index(
        {{ indices.load("row", "table") }}, {{ ranges.load("table", 1) }}, {{ cells.pointer }} + table * {{ cell_words }});
    {{ target.store("position", "row", "table") }}
{% endcall %}
