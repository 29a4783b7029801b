{% if device.fp64 %}
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
{% endif %}
#define INLINE static inline __attribute__((always_inline))

// Halves at a multiple of the vector's size.
#define load_half1(p) vload_half(0, p)
#define store_half1(v, p) vstore_half(v, 0, p)
{% if device.ptx %}
{% include "ptx.cl" %}

#define load_half2(p) unpack_halves(*(const global uint*)(p))
#define store_half2(v, p) (*(global uint*)(p) = pack_halves(v))
{% for width in (4, 8) %}
INLINE float{{ width }} load_half{{ width }}(const global half* p) {
    const uint{{ width // 2 }} bits = *(const global uint{{ width // 2 }}*)p;
    return (float{{ width }})(
        {%- for n in range(width // 2) %}unpack_halves(bits.s{{ n }}){{ "" if loop.last else ", " }}{% endfor %});
}
INLINE void store_half{{ width }}(float{{ width }} v, global half* p) {
    *(global uint{{ width // 2 }}*)p = (uint{{ width // 2 }})(
        {%- for n in range(0, width, 2) %}pack_halves(v.s{{ n }}{{ n + 1 }}){{ "" if loop.last else ", " }}{% endfor %});
}
{% endfor %}
{% else %}
{% for width in (2, 4, 8, 16) %}
#define load_half{{ width }}(p) vloada_half{{ width }}(0, p)
#define store_half{{ width }}(v, p) vstorea_half{{ width }}(v, 0, p)
{% endfor %}
{% endif %}

// The first work-item to find a bad value leaves it for the host.
INLINE void report_fault(global int* cell, long value) {
    if (atomic_cmpxchg(cell, 0, 1) == 0) *(global long*)(cell + 2) = value;
}

{% include "narrow.cl" %}

{% include "functions.cl" %}
