{% from "sliding.cl" import slide with context %}
{% call(step, sum, cell, tap) slide("0") %}
{% if step == "add" %}
{{ sum }} = {{ "fma" if device.is_cpu else "mad" }}({{ cell }}, {{ weights.load("(%s) * %d + term" % (tap, group[0]), "channel", width=variant.width) }}, {{ sum }});
{% endif %}
{% endcall %}
