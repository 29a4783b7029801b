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

// The low half of a local pointer is its shared-memory address.
#define SHARED(pointer) ((uint)(size_t)(pointer))

// Starts to fill 16 bytes: `count` of them from the source, and the rest with zeros.
INLINE void copy_start(local uchar* target, const global void* source, int count) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        :: "r"(SHARED(target)), "l"(source), "r"(count) : "memory");
}
#define copies_commit() asm volatile("cp.async.commit_group;" ::: "memory")
#define copies_wait(pending) asm volatile("cp.async.wait_group " #pending ";" ::: "memory")

INLINE void prefetch_line(const global void* address) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}

// Four matrices of 8 rows by 16 bytes. Lanes 8i to 8i + 7 name the rows of matrix i.
{% for name, modifier in (("load_matrices", ""), ("load_transposed", ".trans")) %}
INLINE uint4 {{ name }}(const local uchar* row) {
    uint a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4{{ modifier }}.shared.b16 { %0, %1, %2, %3}, [%4];"
        : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(SHARED(row)) : "memory");
    return (uint4)(a, b, c, d);
}
{% endfor %}

// A warp's (16 rows x 32 bytes) times (32 bytes x 8 columns), plus c.
{% for name, shape in (("mma_half", "m16n8k16.row.col.f32.f16.f16"), ("mma_tf32", "m16n8k8.row.col.f32.tf32.tf32")) %}
INLINE float4 {{ name }}(uint4 a, uint2 b, float4 c) {
    float x, y, z, w;
    asm("mma.sync.aligned.{{ shape }}.f32 { %0, %1, %2, %3}, { %4, %5, %6, %7}, { %8, %9}, { %10, %11, %12, %13};"
        : "=f"(x), "=f"(y), "=f"(z), "=f"(w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y), "f"(c.x), "f"(c.y), "f"(c.z), "f"(c.w));
    return (float4)(x, y, z, w);
}
{% endfor %}

// The value of the lane whose number differs by `mask`.
INLINE float swap_lanes(float value, int mask) {
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(mask));
    return other;
}

// The shuffle tells the compiler that the number is the same in every lane.
INLINE int warp_number(int thread) {
    int warp;
    asm volatile("shfl.sync.idx.b32 %0, %1, 0, 31, -1;" : "=r"(warp) : "r"(thread >> 5));
    return warp;
}

// Counters that order memory between work-groups. One work-item uses them, next to a barrier.
INLINE int count_and_read(global int* counter) {
    int before;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
    return before;
}
INLINE void count_release(global int* counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" :: "l"(counter) : "memory");
}
INLINE int count_acquire(const global int* counter) {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

// What another work-group of this launch wrote, so not through this one's cache.
INLINE float4 load_shared_result(const global float4* address) {
    float x, y, z, w;
    asm volatile("ld.global.cg.v4.f32 { %0, %1, %2, %3}, [%4];"
        : "=f"(x), "=f"(y), "=f"(z), "=f"(w) : "l"(address) : "memory");
    return (float4)(x, y, z, w);
}

#define partial_barrier(threads) asm volatile("bar.sync 1, " #threads ";" ::: "memory")

// Source cannot bound a kernel's registers: this comment becomes .minnctapersm in the PTX.
#define resident_groups(count) asm volatile("//resident " #count)
