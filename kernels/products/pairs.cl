// Adds the products of two terms to each of the integers whose bits are in `sum`.
INLINE float8 add_pairs(short16 cells, short16 weights, float8 sum) {
#ifdef __AVX2__  // PoCL does not find the instruction by itself. Intel's runtime does.
    return as_float8(as_int8(sum) + __builtin_ia32_pmaddwd256(cells, weights));
#else
    const int16 products = convert_int16(cells) * convert_int16(weights);
    return as_float8(as_int8(sum) + (products.even + products.odd));
#endif
}
