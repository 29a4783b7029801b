{# Runs its block once for each `item` of Code.launch_items; `continue` skips the rest of one.
   Import it with context. #}
{% macro each() %}
{% if threads == 1 %}
for (int item = tile * {{ item_span }}, items_end = min(item + {{ item_span }}, {{ item_count }}); item < items_end; ++item) {
{% else %}
for (int item = tile * {{ item_span }} + thread, once = 1; once && item < {{ item_count }}; once = 0) {
{% endif %}
{{ caller() }}
}
{% endmacro %}
