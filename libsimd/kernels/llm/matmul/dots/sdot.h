/* SDOT by lane: one load of 16 activations serves four groups, so nothing is broadcast. A tile of four
 * tokens by four vectors does 64 SDOT for 20 loads. */
#include "kernels/llm/matmul/fields.h"

INLINE void sdot_dots(DOT_PARAMETERS) {
    vi x[MAX_NR][2];
    UNROLLED (t, p.tokens) {
        UNROLLED (half, dot_groups(p.f) / 4)
            x[t][half] = vi_load(p.x[t] + 32 * segment + 4 * first + 16 * half);
        UNROLLED (v, p.vectors)
            dots[t][v] = p.f->offset ? vi_broadcast(&bias[t]->whole) : (vi){0};
    }
    UNROLLED (step, dot_groups(p.f)) {
        const int g = group_at_step(p, step);
        UNROLLED (v, p.vectors) {
            const vi codes = weights_codes(p, segment, first + g, v);
            UNROLLED (t, p.tokens) {
                vi dot = arm_sdot_lane(dots[t][v], codes, x[t][g / 4], g % 4);
                PIN(dot);
                dots[t][v] = dot;
            }
        }
    }
}
