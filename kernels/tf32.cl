// Float32 accuracy on tensor cores, which read only the top 19 bits of each operand:
// a * b = top(a) * top(b) + rest(a) * top(b) + top(a) * rest(b), to one part in 2^21.
INLINE uint4 tf32_rest(uint4 bits) {
    return as_uint4(as_float4(bits) - as_float4(bits & 0xffffe000u));
}

// Tensor cores round their sums towards zero, so the large term is summed outside them.
#define mma_split(a, a_rest, b, b_rest, sum, correction) { \
    correction = mma_tf32(a_rest, b, correction); \
    sum += mma_tf32(a, b, (float4)0); \
    correction = mma_tf32(a, b_rest, correction); }

// An infinite operand has a NaN for its rest, and the sum alone is then the answer.
INLINE float4 corrected(float4 sum, float4 correction) {
    return select(sum, sum + correction, isfinite(correction));
}
