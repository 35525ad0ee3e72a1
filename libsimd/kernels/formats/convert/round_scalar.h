/* The reference for rounding 32 floats to a stored Q8_0 or Q4_0 block, as GGUF's own tools do it.
 * A block with NaN or infinity gets a NaN scale. */
#include "kernels/scalar_math.h"

/* Writes the scale and returns its inverse, or 0 where that is not a finite number. */
FS_INLINE float write_scale(float scale, uint8_t *block) {
    uint16_t half = scale == scale ? to_f16(scale) : 0x7e00;
    memcpy(block, &half, 2);
    return __builtin_fabsf(scale) > 0x1p-128f ? 1 / scale : 0;
}

FS_INLINE void round_q8_0(const fs_f32 *x, uint8_t *block) {
    float inverse = write_scale(largest_magnitude(x, 32) / 127, block);
    for (int i = 0; i < 32; i++) {
        float scaled = inverse != 0 ? x[i] * inverse : 0;
        int whole = (int)scaled;
        float rest = scaled - (float)whole; /* halves go away from zero */
        block[2 + i] = (uint8_t)(whole + (rest >= 0.5f) - (rest <= -0.5f));
    }
}

FS_INLINE void round_q4_0(const fs_f32 *x, uint8_t *block) {
    float most = largest_magnitude(x, 32), extreme = most;
    for (int i = 31; i >= 0; i--)
        if (__builtin_fabsf(x[i]) == most)
            extreme = x[i];
    float inverse = write_scale(extreme / -8, block);
    memset(block + 2, 0, 16);
    for (int i = 0; i < 32; i++) {
        int code = inverse != 0 ? (int)(x[i] * inverse + 8.5f) : 8;
        block[2 + i % 16] |= (uint8_t)((code < 15 ? code : 15) << i / 16 * 4);
    }
}
