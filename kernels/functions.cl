// Functions that elementwise snippets call.
INLINE float round_to_half(float x) {
    ushort bits;
    vstore_half(x, 0, (private half*)&bits);
    return vload_half(0, (private half*)&bits);
}

// Wraps like a product. A negative exponent gives the integer part of the real power.
INLINE long whole_power(long base, long exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    ulong power = 1;
    for (ulong square = base; exponent; exponent >>= 1, square *= square)
        if (exponent & 1) power *= square;
    return power;
}
