// The inline PTX that kernels use, one instruction to a function. It needs sm_80.

INLINE float2 unpack_halves(uint bits) {
    float low, high;
    asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(low), "=f"(high) : "r"(bits));
    return (float2)(low, high);
}

INLINE uint pack_halves(float2 pair) {
    uint bits;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(pair.y), "f"(pair.x));
    return bits;
}
