/* Activations as the quantized products take them: int8 codes in [-127, 127], a float32 scale, and the
 * sums that the weights' offsets and minimums need. `format` is the weights' format.
 *
 * scale = largest magnitude / 127, and code = x * (127 / largest magnitude), to nearest even.
 * A block with NaN or infinity has a NaN scale and zero codes. One whose largest magnitude is under
 * FS_MIN_PEAK, where that quotient could overflow, is all zero. */
#ifndef FS_KERNELS_ACTIVATIONS_H
#define FS_KERNELS_ACTIVATIONS_H

#include "kernels/kernel.h"

#define FS_MIN_PEAK 0x1p-120f

/* -offset times a sub-block's sum of codes. `halves` splits it as pmaddubsw does, modulo 2^16: the
 * first two and the last two of every four codes. */
struct fs_bias {
    int16_t halves[2];
    int32_t whole;
};

struct fs_a32 {
    int8_t codes[32];
    struct fs_bias bias[1];
    float scale;
    float scaled_sum; /* scale times the sum of the codes */
};

struct fs_a256 {
    int8_t codes[256];
    int16_t sums[16];
    float scale;
    float unused[3];
    struct fs_bias bias[16];
};

/* What a variant may add to a weight's value to make it unsigned. */
FS_INLINE int fs_dot_offset(const struct fs_format *f) { return fs_is_wide(f) ? 128 : f->offset; }

/* What a product with this format reads of a row, for each block of weights. */
FS_INLINE size_t fs_activation_block_bytes(const struct fs_format *f) {
    return fs_is_float(f) ? sizeof(float) : f->sub ? sizeof(struct fs_a256) : sizeof(struct fs_a32);
}

#endif
