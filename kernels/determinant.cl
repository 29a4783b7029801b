{# Gaussian elimination with partial pivoting, a work-item for each matrix. #}
{% from "items.cl" import each with context %}
{% set real = source.type %}
{% call each() %}
    global {{ real }}* const m = {{ copy.pointer }} + item * {{ size * size }};
    for (int n = 0; n < {{ size * size }}; ++n) m[n] = {{ source.load("item", "n") }};
    // The exponent is kept apart, because partial products may leave the range.
    {{ real }} mantissa = 1;
    int exponent = 0;
    for (int step = 0; step < {{ size }} && mantissa != 0; ++step) {
        global {{ real }}* const top = m + step * {{ size }};
        global {{ real }}* best = top;
        for (global {{ real }}* row = top; row < m + {{ size * size }}; row += {{ size }})
            if (fabs(row[step]) > fabs(best[step]) || isnan(row[step])) best = row;
        for (int n = step; n < {{ size }}; ++n) {
            const {{ real }} x = best[n];
            best[n] = top[n];
            top[n] = x;
        }
        int shift;
        mantissa = frexp(mantissa * (best == top ? top[step] : -top[step]), &shift);
        exponent += shift;
        for (global {{ real }}* row = top + {{ size }}; row < m + {{ size * size }}; row += {{ size }}) {
            const {{ real }} factor = row[step] / top[step];
            for (int n = step + 1; n < {{ size }}; ++n) row[n] -= factor * top[n];
        }
    }
    {{ out.store("ldexp(mantissa, exponent)", "item") }}
{% endcall %}
