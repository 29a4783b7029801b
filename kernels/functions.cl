// Functions that elementwise snippets call.

{% macro horner(x, coefficients, T) %}
{{ "fma(" * (coefficients | length - 1) }}({{ T }}){{ coefficients[0] }}f
{%- for c in coefficients[1:] %}, {{ x }}, ({{ T }}){{ c }}f){% endfor %}
{% endmacro %}
{# Minimax fits, highest power first. #}
{# (2^f - 1) / f for |f| <= 1/2 #}
{% set exp2_fit = (0.000153533809, 0.00133988808, 0.00961843692, 0.0555033237, 0.240226477, 0.693147182) %}
{# log2(erfc(a / sqrt(2))) / a for a >= 0. It falls without bound, so `a` needs no limit. #}
{% set tail_fit = (-2.33493734e-06, 3.37376696e-05, -0.000161293108, -0.000191705331, 0.00712686731, -0.0525336154, -0.459198266, -1.151106) %}
{# erf(x) / x in x^2, for |x| <= 0.8 #}
{% set erf_fit = (-0.000653517433, 0.00508512137, -0.0268208012, 0.112831131, -0.376126021, 1.12837911) %}
{# (tanh(x) - x) / x^3 in x^2, for |x| <= 0.55 #}
{% set tanh_fit = (0.016437361, -0.0526717007, 0.133207232, -0.333329469) %}
// These are within a few ulps and have no branch. CPU runtimes' own are calls, which cost an
// epilogue its registers, and some of them work lane by lane.
{% for width in ("", 2, 4, 8, 16) %}
{% set T, I = "float" ~ width, "int" ~ width %}
{% if device.is_cpu %}
// Adding `magic` leaves an integer plus the exponent's bias in the low bits.
INLINE {{ T }} decay_{{ T }}({{ T }} t) {  // 2^t for t <= 0
    t = t < -127.0f ? ({{ T }})-127.0f : t;
    const {{ T }} magic = 12583039.0f, n = t + magic, f = t - (n - magic);
    return fma({{ horner("f", exp2_fit, T) }}, f, ({{ T }})1) * as_{{ T }}(as_u{{ I }}(n) << 23);
}
INLINE {{ T }} exp_{{ T }}({{ T }} x) {
    x = x < -104.0f ? ({{ T }})-104.0f : x;
    x = x > 89.0f ? ({{ T }})89.0f : x;
    const {{ T }} magic = 12583166.0f, biased = fma(x, ({{ T }})M_LOG2E_F, magic), n = biased - magic;
    const {{ T }} f = fma(x, ({{ T }})1.92596303e-8f, fma(x, ({{ T }})M_LOG2E_F, -n));
    // In two factors, since 2^n may lie just outside the normal range.
    const u{{ I }} both = as_u{{ I }}(biased), first = both >> 1;
    const {{ T }} power = fma({{ horner("f", exp2_fit, T) }}, f, ({{ T }})1) * as_{{ T }}(first << 23);
    // Results below the normal range are zero: a CPU takes a hundred cycles to make one.
    return (x < -87.3f ? ({{ T }})0 : power) * as_{{ T }}((both - first) << 23);
}
INLINE {{ T }} rint_{{ T }}({{ T }} x) {  // From 2^23 on, floats have no fraction.
    return fabs(x) < 0x1p23f ? copysign(fabs(x) + 0x1p23f - 0x1p23f, x) : x;
}
{% else %}
#define rint_{{ T }} rint
#define decay_{{ T }} {{ "native_exp2" if device.ptx else "exp2" }}
#define exp_{{ T }} exp
{% endif %}
#define inverse_{{ T }}(x) {{ "native_recip(x)" if device.ptx else "(1.0f / (x))" }}
INLINE {{ T }} sigmoid_{{ T }}({{ T }} x) {
    const {{ T }} small = decay_{{ T }}(fabs(x) * -M_LOG2E_F);
    return (x < 0.0f ? small : ({{ T }})1) * inverse_{{ T }}(1.0f + small);
}
INLINE {{ T }} tanh_{{ T }}({{ T }} x) {
    const {{ T }} square = x * x, small = decay_{{ T }}(fabs(x) * (-2 * M_LOG2E_F));
    const {{ T }} far = (1.0f - small) * inverse_{{ T }}(1.0f + small);
    return fabs(x) < 0.55f ? fma({{ horner("square", tanh_fit, T) }}, square, ({{ T }})1) * x : x < 0.0f ? -far : far;
}
INLINE {{ T }} normal_tail_{{ T }}({{ T }} a) {
    return decay_{{ T }}(fma({{ horner("a", tail_fit, T) }}, a, ({{ T }})-1));
}
INLINE {{ T }} erf_{{ T }}({{ T }} x) {
    const {{ T }} square = x * x, far = 1.0f - 2.0f * normal_tail_{{ T }}(fabs(x) * M_SQRT2_F);
    return fabs(x) < 0.8f ? {{ horner("square", erf_fit, T) }} * x : x < 0.0f ? -far : far;
}
INLINE {{ T }} gelu_{{ T }}({{ T }} x) {
    const {{ T }} tail = normal_tail_{{ T }}(fabs(x));
    return x * (x < 0.0f ? tail : 1.0f - tail);
}
{% for F in [T] + ["double" ~ width] * device.fp64 %}
// Unlike clamp, it keeps a NaN. In two steps, it is two instructions on a CPU.
INLINE {{ F }} clip_{{ F }}({{ F }} x, {{ F }} low, {{ F }} high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}
{% endfor %}
{% if device.fp64 %}
#define rint_double{{ width }} rint
#define exp_double{{ width }} exp
#define tanh_double{{ width }} tanh
#define erf_double{{ width }} erf
#define sigmoid_double{{ width }}(x) (1.0 / (1.0 + exp(-(x))))
#define gelu_double{{ width }}(x) (0.5 * (x) * erfc((x) * -M_SQRT1_2))
{% endif %}
{% endfor %}

// Wraps like a product. A negative exponent gives the integer part of the real power.
INLINE long whole_power(long base, long exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    ulong power = 1;
    for (ulong square = base; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) power *= square;
    return power;
}
