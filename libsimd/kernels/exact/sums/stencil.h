/* exact_stencil and exact_convolve. An item is a segment of a line of the output. */
#ifndef FS_KERNELS_SUMS_STENCIL_H
#define FS_KERNELS_SUMS_STENCIL_H

#include "kernels/exact/sums/sums.h"

/* What lies beyond the grid. A convolution has nothing there, its weights in reverse, and, unlike a
 * stencil, terms for weights of 0. */
enum fs_boundary { FS_REFLECT, FS_CONSTANT_FILL, FS_NEAREST, FS_MIRROR, FS_WRAP, FS_CONVOLUTION };

/* Along each axis, output i takes weight k times the grid at i + k - before. */
struct fs_stencil {
    size_t channels, grid[3], weights[3], before[3], out[3];
    size_t segment;
    enum fs_boundary boundary;
    enum fs_rounding rounding;
};

enum { FS_SEGMENT = 512, FS_SEGMENT_STEP = 32 };

struct fs_segment {
    const fs_f64 *grid, *weights, *fill;
    uint8_t *out;
    size_t at[3], count;
};

/* A weight that takes part, and where its values lie among a segment's copies of lines. */
struct fs_tap {
    double weight;
    size_t offset;
};

FS_INLINE size_t fs_stencil_lines(const struct fs_stencil *s) {
    return s->channels * s->weights[0] * s->weights[1];
}
FS_INLINE size_t fs_stencil_pitch(const struct fs_stencil *s) {
    return fs_round_up(s->segment + s->weights[2], 8);
}
FS_INLINE size_t fs_stencil_items(const struct fs_stencil *s) {
    return s->out[0] * s->out[1] * fs_ceil_div(s->out[2], s->segment);
}

FS_INLINE size_t fs_stencil_scratch(const struct fs_stencil *s) {
    return fs_mul(fs_stencil_lines(s),
                  fs_stencil_pitch(s) * sizeof(double) + s->weights[2] * sizeof(struct fs_tap));
}

struct fs_segment fs_segment_of(const struct fs_args *args, size_t item);

/* Both work on scratch memory: the taps lie behind the copies. The first returns their number. */
size_t fs_list_taps(const struct fs_stencil *s, const struct fs_segment *segment, struct fs_tap *taps);
void fs_copy_lines(const struct fs_stencil *s, const struct fs_segment *segment, const struct fs_tap *taps,
                   size_t tap_count, double *copies);

/* Writes one result of a segment through the long accumulator. */
void fs_stencil_result(const struct fs_stencil *s, const struct fs_segment *segment, size_t i);

fs_kernel_function fs_stencil_reference;

#endif
