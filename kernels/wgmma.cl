{# Hopper's warp-group product. The driver only takes it for the target sm_90a, which source cannot
   ask for, so the instructions stand as comments until the program's PTX is retargeted. #}
#ifndef SM90A
#define SM90A "//sm_90a "
#define warpgroup_see_stores() asm volatile("fence.proxy.async.shared::cta;" ::: "memory")
#define warpgroup_begin() asm volatile(SM90A "wgmma.fence.sync.aligned;" ::: "memory")
#define warpgroup_commit() asm volatile(SM90A "wgmma.commit_group.sync.aligned;" ::: "memory")
#define warpgroup_wait(pending) asm volatile(SM90A "wgmma.wait_group.sync.aligned " #pending ";" ::: "memory")
// Keeps the compiler from reading a sum before the wait.
#define warpgroup_settle(v) asm volatile("" : "+f"(v) :: "memory")

// Rows of 128 swizzled bytes, in groups of 8 that lie 1024 bytes apart.
INLINE ulong matrix(const local uchar* base, int offset) {
    return upsample(0x40000040u, (SHARED(base) >> 4) + 0x10000u + offset / 16);
}
#endif

// sum += (64 rows x 16 halves) times (16 halves x {{ columns }} columns)
INLINE void warpgroup_mma{{ columns }}(float* sum, ulong a, ulong b) {
{% set count = columns // 2 %}
    asm volatile(SM90A "wgmma.mma_async.sync.aligned.m64n{{ columns }}k16.f32.f16.f16 {"
        "{% for n in range(count) %}%{{ n }}{{ "" if loop.last else ", " }}{% endfor %}"
        "}, %{{ count }}, %{{ count + 1 }}, 1, 1, 1, 0, 0;"
        : {% for n in range(count) %}"+f"(sum[{{ n }}]){{ "" if loop.last else ", " }}{% endfor %}

        : "l"(a), "l"(b) : "memory");
}
