#include "verify/limits/probes.h"

/* Independent sums: more than latency times ports on every core, and few enough not to spill. */
enum { CHAINS = REGISTERS * 3 / 4 };

KERNEL size_t probe_float32(size_t steps) {
    volatile float opaque = 0.001f; /* exact sums would take software FMA's slow path */
    const vf a = vf_splat(opaque), b = vf_splat(opaque);
    vf sums[CHAINS];
    UNROLLED (i, CHAINS)
        sums[i] = vf_splat(opaque);
    for (size_t step = 0; step < steps; step++)
        UNROLLED (i, CHAINS)
            sums[i] = vf_fma(a, b, sums[i]);
    UNROLLED (i, CHAINS)
        PIN(sums[i]);
    return steps * CHAINS * LANES;
}

KERNEL size_t probe_int8(size_t steps) {
    volatile int32_t opaque = 0x01020304;
    vi codes = vi_splat(opaque), x = vi_splat(opaque), dots[CHAINS];
    UNROLLED (i, CHAINS)
        dots[i] = vi_splat(opaque);
    for (size_t step = 0; step < steps; step++)
        UNROLLED (i, CHAINS) {
            PIN(x); /* or the product would be computed once */
            dots[i] = narrow_step(dots[i], codes, x);
            PIN(dots[i]);
        }
    return steps * CHAINS * LANES * 4;
}

KERNEL void probe_read(const uint8_t *data, size_t stretch) {
    vi seen[FS_READ_STREAMS] = {{0}};
    for (const uint8_t *line = data; line < data + stretch; line += FS_LINE)
        UNROLLED (stream, FS_READ_STREAMS) {
            UNROLLED (part, FS_LINE / sizeof(vi)) {
                seen[stream] ^= vi_load(line + (size_t)stream * stretch + (size_t)part * sizeof(vi));
            }
        }
    UNROLLED (stream, FS_READ_STREAMS)
        PIN(seen[stream]);
}
