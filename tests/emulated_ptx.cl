// kernels/ptx.cl in standard OpenCL C, written from the PTX manual, so that any device can check
// the kernels' indexing. Lanes trade registers through local memory just below `scratch`.
// Every work-item of the group must reach each collective call.

INLINE float2 unpack_halves(uint bits) { return vload_half2(0, (private half*)&bits); }
INLINE uint pack_halves(float2 pair) {
    uint bits;
    vstore_half2(pair, 0, (private half*)&bits);
    return bits;
}

INLINE void copy_start(local uchar* target, const global void* source, int count) {
    for (int n = 0; n < 4; ++n) ((local uint*)target)[n] = 4 * n < count ? ((const global uint*)source)[n] : 0;
}
#define copies_commit()
#define copies_wait(pending)
#define prefetch_line(address)

#define TRADE ((local uint8*)scratch - 512 + (thread & ~31))
#define LANE (thread & 31)
#define APART __attribute__((noinline))

INLINE void offer(local uint8* trade, int lane, uint8 registers) {
    barrier(CLK_LOCAL_MEM_FENCE);
    trade[lane] = registers;
    barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE uint4 emulate_ldmatrix(local uint8* trade, int lane, const local uchar* base, const local uchar* row, bool transposed) {
    offer(trade, lane, (uint8)(row - base));
    uint words[4];
    for (int m = 0; m < 4; ++m) {
        ushort pair[2];
        for (int e = 0; e < 2; ++e) {
            const int across = lane % 4 * 2 + e, down = lane / 4;
            pair[e] = ((const local ushort*)(base + trade[m * 8 + (transposed ? across : down)].s0))[transposed ? down : across];
        }
        words[m] = upsample(pair[1], pair[0]);
    }
    return vload4(0, words);
}
#define load_matrices(row) emulate_ldmatrix(TRADE, LANE, scratch, row, false)
#define load_transposed(row) emulate_ldmatrix(TRADE, LANE, scratch, row, true)

INLINE float word_product(uint a, uint b, bool halves) {
    if (!halves) return as_float(a & 0xffffe000u) * as_float(b & 0xffffe000u);
    const float2 products = unpack_halves(a) * unpack_halves(b);
    return products.x + products.y;
}

INLINE float4 emulate_mma(local uint8* trade, int lane, uint4 a, uint2 b, float4 c, bool halves) {
    offer(trade, lane, (uint8)(a, b, 0, 0));
    float sums[4] = {c.x, c.y, c.z, c.w};
    for (int n = 0; n < 4; ++n)
        for (int k = 0; k < 4; ++k) {
            const uint8 row = trade[lane / 4 * 4 + k], column = trade[(lane % 4 * 2 + n % 2) * 4 + k];
            sums[n] += word_product(n < 2 ? row.s0 : row.s1, column.s4, halves)
                + word_product(n < 2 ? row.s2 : row.s3, column.s5, halves);
        }
    return vload4(0, sums);
}
#define mma_half(a, b, c) emulate_mma(TRADE, LANE, a, b, c, true)
#define mma_tf32(a, b, c) emulate_mma(TRADE, LANE, a, b, c, false)

INLINE float emulate_shuffle(local uint8* trade, int lane, float value, int mask) {
    offer(trade, lane, (uint8)as_uint(value));
    return as_float(trade[lane ^ mask].s0);
}
#define swap_lanes(value, mask) emulate_shuffle(TRADE, LANE, value, mask)

#define native_exp2 exp2  // NVIDIA's is good to 2 ulp.
#define warp_number(thread) ((thread) / 32)

#define resident_groups(count)
#define count_and_read(counter) atomic_inc(counter)
#define count_release(counter) atomic_inc(counter)
#define count_acquire(counter) atomic_add((global int*)(counter), 0)
#define load_shared_result(address) (*(address))

// kernels/wgmma.cl
#define warpgroup_see_stores()
#define matrix(base, offset) ((base) - scratch + (offset))
#define warpgroup_begin()
#define warpgroup_commit()
#define warpgroup_wait(pending)
#define warpgroup_settle(v)

INLINE uint swizzled_word(const local uchar* base, uint address) {
    return *(const local uint*)(base + (address ^ (address >> 3 & 0x70)));
}

APART void emulate_wgmma(float* sum, int columns, int thread, const local uchar* base, uint a, uint b) {
    for (int n = 0; n < columns / 2; ++n) {
        const int row = thread / 32 % 4 * 16 + thread % 32 / 4 + n / 2 % 2 * 8;
        const int column = n / 4 * 8 + thread % 4 * 2 + n % 2;
        for (int k = 0; k < 32; k += 4)
            sum[n] += word_product(swizzled_word(base, a + row * 128 + k), swizzled_word(base, b + column * 128 + k), true);
    }
}

INLINE void emulate_wgmma_tf32(float* sum, int columns, int thread, local uchar* scratch, uint4 a, uint b, int adds) {
    offer(TRADE, LANE, (uint8)(a, a));
    for (int n = 0; n < columns / 2; ++n) {
        const uint line = b + (n / 4 * 8 + thread % 4 * 2 + n % 2) * 128;
        if (!adds) sum[n] = 0;
        for (int k = 0; k < 4; ++k) {
            const uint8 row = TRADE[LANE / 4 * 4 + k];
            sum[n] += word_product(n % 4 < 2 ? row.s0 : row.s1, swizzled_word(scratch, line + 4 * k), false)
                + word_product(n % 4 < 2 ? row.s2 : row.s3, swizzled_word(scratch, line + 16 + 4 * k), false);
        }
    }
}
{% for columns in range(16, 257, 16) %}
#define warpgroup_half{{ columns }}(sum, a, b) emulate_wgmma(sum, {{ columns }}, thread, scratch, a, b)
#define warpgroup_tf32_{{ columns }}(sum, a, b, adds) emulate_wgmma_tf32(sum, {{ columns }}, thread, scratch, a, b, adds)
{% endfor %}
