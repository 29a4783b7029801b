{% extends "resample/taps.cl" %}
{% block positions %}
{% for taps in axes %}
    const int base{{ taps.axis }} = o{{ taps.axis }} - {{ before[taps.axis] }};
{% endfor %}
{% endblock %}
