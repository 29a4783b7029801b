// Functions that elementwise snippets call.
INLINE float round_to_half(float x) {
    ushort bits;
    vstore_half(x, 0, (private half*)&bits);
    return vload_half(0, (private half*)&bits);
}
