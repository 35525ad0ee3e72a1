/* fs_sampling_scalar: the reference for softmax, logsumexp and argmax. sample.c has sample. */
#include "base/elementary.h"
#include "kernels/llm/sampling/sample.h"
#include "kernels/scalar_math.h"

/* The sum of exp((x - most) * scale). The terms are written to `terms`, if that is given. */
static float sum_of_exponentials(const fs_f32 *x, size_t width, float most, float scale, fs_f32 *terms) {
    float sums[16] = {0};
    for (size_t i = 0; i < width; i++) {
        float term = exponential((x[i] - most) * scale);
        sums[i % 16] += term;
        if (terms)
            terms[i] = term;
    }
    return sum_of_lanes(sums);
}

static void softmax(FS_KERNEL_PARAMETERS) {
    for (size_t row = first; row < last; row++) {
        const fs_f32 *x = fs_row(args->in[0], row);
        fs_f32 *y = fs_row(args->out, row);
        float scale = args->in[1].data ? *(const fs_f32 *)fs_row(args->in[1], row) : 1;
        float inverse = 1 / sum_of_exponentials(x, args->width, largest(x, args->width), scale, y);
        for (size_t i = 0; i < args->width; i++)
            y[i] *= inverse;
    }
}

static void logsumexp(FS_KERNEL_PARAMETERS) {
    for (size_t row = first; row < last; row++) {
        const fs_f32 *x = fs_row(args->in[0], row);
        float most = largest(x, args->width);
        *(fs_f32 *)fs_row(args->out, row) =
            (float)(most + fs_log(sum_of_exponentials(x, args->width, most, 1, NULL)));
    }
}

/* NaN is passed over; a row of nothing else gives 0. */
static void argmax(FS_KERNEL_PARAMETERS) {
    for (size_t row = first; row < last; row++) {
        const fs_f32 *x = fs_row(args->in[0], row);
        float most = largest(x, args->width);
        size_t i = 0;
        while (i < args->width && x[i] != most)
            i++;
        *(fs_i32 *)fs_row(args->out, row) = i < args->width ? (int32_t)i : 0;
    }
}

const struct fs_kernel_entry fs_sampling_scalar[] = {
    {"softmax", softmax}, {"logsumexp", logsumexp}, {"argmax", argmax}, {"sample", fs_sample}, {0}};
