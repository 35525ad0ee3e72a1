/* The vector form of softmax, logsumexp and argmax. The build makes the tables fs_sampling_sse41,
 * fs_sampling_avx2, fs_sampling_avx512 and fs_sampling_neon from it. */
#include "base/elementary.h"
#include "kernels/vector_math.h"

INLINE float sum_of_exponentials(const fs_f32 *x, size_t width, vf most, float scale, fs_f32 *terms) {
    vf sums[VECTORS_16] = {0};
    EACH_VECTOR_OF_16(width, {
        vf term = exp_of((load_upto(x + i, left) - most) * scale);
        sums[v] += (vf)((vi)term & lanes_below(left));
        if (terms)
            store_upto(terms + i, term, left);
    });
    return sum_of_16(sums);
}

KERNEL void softmax(FS_KERNEL_PARAMETERS) {
    const size_t width = args->width;
    for (size_t row = first; row < last; row++) {
        const fs_f32 *x = fs_row(args->in[0], row);
        fs_f32 *y = fs_row(args->out, row);
        float scale = args->in[1].data ? *(const fs_f32 *)fs_row(args->in[1], row) : 1;
        float inverse = 1 / sum_of_exponentials(x, width, largest_of(x, width), scale, y);
        EACH_VECTOR(width, store_upto(y + i, load_upto(y + i, left) * inverse, left));
    }
}

KERNEL void logsumexp(FS_KERNEL_PARAMETERS) {
    for (size_t row = first; row < last; row++) {
        const fs_f32 *x = fs_row(args->in[0], row);
        vf most = largest_of(x, args->width);
        float sum = sum_of_exponentials(x, args->width, most, 1, NULL);
        *(fs_f32 *)fs_row(args->out, row) = (float)(most[0] + fs_log(sum));
    }
}

KERNEL void argmax(FS_KERNEL_PARAMETERS) {
    for (size_t row = first; row < last; row++) {
        const size_t i = first_largest(fs_row(args->in[0], row), args->width);
        *(fs_i32 *)fs_row(args->out, row) = i < args->width ? (int32_t)i : 0;
    }
}

#define SAMPLING_KERNELS {"softmax", softmax}, {"logsumexp", logsumexp}, {"argmax", argmax},
