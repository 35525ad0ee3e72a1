/* Rounds 32 floats to a stored Q8_0 or Q4_0 block. */

/* Writes the scale for an extreme value and returns its inverse in every lane, or 0. */
INLINE vf write_scale(int32_t magnitude_bits, float extreme, float steps, uint8_t *block) {
    bool finite = magnitude_bits < INFINITY_BITS;
    float scale = extreme / steps;
    uint16_t half = finite ? one_to_f16(scale) : 0x7e00;
    memcpy(block, &half, 2);
    return vf_splat(finite && __builtin_fabsf(scale) > 0x1p-128f ? 1 / scale : 0);
}

INLINE vf scaled_or_zero(const fs_f32 *x, vf inverse) {
    return (vf)((vi)(vf_load(x) * inverse) & (inverse != 0));
}

INLINE void round_q8_0(const fs_f32 *x, uint8_t *block) {
    int32_t most = largest_magnitude_bits(x, 32);
    vf inverse = write_scale(most, ((vf)vi_splat(most))[0], 127, block);
    UNROLLED (v, 32 / LANES) {
        vf scaled = scaled_or_zero(x + v * LANES, inverse);
        /* Adding the float just under a half and truncating rounds halves away from zero. */
        vf nudge = (vf)(((vi)scaled & INT32_MIN) | (vi)vf_splat(0x1.fffffep-2f));
        vi_store_i8(block + 2 + v * LANES, vi_truncate(scaled + nudge));
    }
}

INLINE void round_q4_0(const fs_f32 *x, uint8_t *block) {
    int32_t most = largest_magnitude_bits(x, 32);
    vi nearness = {0}; /* 32 - i for the first element i of that magnitude */
    UNROLLED (v, 32 / LANES)
        nearness = vi_max(nearness, ((vi_load(x + v * LANES) & 0x7fffffff) == most) &
                                        (32 - v * LANES - vi_lane_numbers()));
    vf inverse = write_scale(most, x[32 - largest_int_lane(nearness)[0]], -8, block);
    UNROLLED (v, VECTORS_16) {
        vi low = vi_truncate(vf_min(scaled_or_zero(x + v * LANES, inverse) + 8.5f, vf_splat(15)));
        vi high = vi_truncate(vf_min(scaled_or_zero(x + 16 + v * LANES, inverse) + 8.5f, vf_splat(15)));
        vi_store_i8(block + 2 + v * LANES, (vi)((vu)(low | high << 4) << 24) >> 24);
    }
}
