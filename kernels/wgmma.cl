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

{% set count = columns // 2 %}
{% set registers %}{ {% for n in range(count) %}%{{ n }}{{ "" if loop.last else ", " }}{% endfor %}}{% endset %}
{% set sums %}{% for n in range(count) %}"+f"(sum[{{ n }}]){{ "" if loop.last else ", " }}{% endfor %}{% endset %}
{% if half %}
// sum += (64 rows x 32 bytes) times (32 bytes x {{ columns }} columns)
INLINE void warpgroup_half{{ columns }}(float* sum, ulong a, ulong b) {
    asm volatile(SM90A "wgmma.mma_async.sync.aligned.m64n{{ columns }}k16.f32.f16.f16 {{ registers }}, "
        "%{{ count }}, %{{ count + 1 }}, 1, 1, 1, 0, 0;"
        : {{ sums }} : "l"(a), "l"(b) : "memory");
}
{% else %}
// Likewise, with the rows in registers. Unless it `adds`, it overwrites the sum.
INLINE void warpgroup_tf32_{{ columns }}(float* sum, uint4 a, ulong b, int adds) {
    asm volatile(SM90A "{ .reg .pred p; setp.ne.b32 p, %{{ count + 5 }}, 0; "
        "wgmma.mma_async.sync.aligned.m64n{{ columns }}k8.f32.tf32.tf32 {{ registers }}, "
        "{ {% for n in range(4) %}%{{ count + n }}{{ "" if loop.last else ", " }}{% endfor %}}, %{{ count + 4 }}, p, 1, 1; }"
        : {{ sums }} : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "r"(adds) : "memory");
}
{% endif %}
