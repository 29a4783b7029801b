// The bits of floats that are narrower than float32. ctype.py has their formats.
INLINE ushort encode_half(float x) {
    ushort bits;
    vstore_half(x, 0, (private half*)&bits);
    return bits;
}
INLINE float decode_half(ushort bits) { return vload_half(0, (private half*)&bits); }

INLINE uint rounded_bits(float x, int dropped) {  // Ties go to even.
    return (as_uint(x) + (1u << (dropped - 1)) - 1 + (as_uint(x) >> dropped & 1)) >> dropped;
}

// Codes of magnitudes go up to `largest`. Where `nan` is the sign bit, there is no negative zero.
INLINE uchar encode_small(float x, uint sign, int mantissa, int bias, uint largest, uint overflow, uint nan) {
    uint code = fabs(x) < ldexp(1.0f, 1 - bias)
        ? (uint)rint(fabs(x) * (1 << (bias - 1 + mantissa)))
        : rounded_bits(fabs(x), 23 - mantissa) - ((127 - bias) << mantissa);
    code = x != x ? nan : code > largest ? overflow : code;
    return signbit(x) && (code || nan != sign) ? code | sign : code;
}
INLINE float decode_small(uint bits, uint sign, int mantissa, int bias, uint largest, uint overflow, uint nan) {
    const uint code = bits & (sign - 1);
    float x = code >> mantissa
        ? as_float((code + ((127 - bias) << mantissa)) << (23 - mantissa))
        : code * (1.0f / (1 << (bias - 1 + mantissa)));
    if (code > largest) x = code == overflow && overflow != nan ? INFINITY : NAN;
    return bits == sign && nan == sign ? NAN : bits & sign ? -x : x;
}
