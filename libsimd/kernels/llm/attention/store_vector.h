/* Rounds keys and values to the cache's format and writes them to their pages. */
#include "kernels/formats/convert/round_vector.h"

INLINE vf saturated(const fs_f32 *x, ptrdiff_t left) {
    return vf_max(vf_splat(-65504), vf_min(vf_splat(65504), load_upto(x, left)));
}

INLINE void round_saturated(const fs_f32 *x, uint8_t *block) {
    float held[32];
    UNROLLED (v, 32 / LANES)
        vf_store(held + v * LANES, saturated(x + v * LANES, LANES));
    round_q8_0(held, block);
}

INLINE void store_head_f16(size_t size, const fs_f32 *key, const fs_f32 *value, uint8_t *tile, size_t lane,
                           uint8_t *values) {
    for (size_t i = 0; i < fs_padded_head(size); i += LANES) {
        uint16_t halves[LANES];
        ptrdiff_t left = (ptrdiff_t)size - (ptrdiff_t)i;
        vf_store_f16(values + 2 * i, saturated(value + fs_min(i, size), left));
        vf_store_f16(halves, saturated(key + fs_min(i, size), left));
        UNROLLED (j, LANES)
            ((fs_u16 *)tile)[(i + (size_t)j) * 16 + lane] = halves[j];
    }
}

INLINE void store_head_f32(size_t size, const fs_f32 *key, const fs_f32 *value, uint8_t *tile, size_t lane,
                           uint8_t *values) {
    for (size_t i = 0; i < fs_padded_head(size); i += LANES)
        vf_store(values + 4 * i, load_upto(value + fs_min(i, size), (ptrdiff_t)size - (ptrdiff_t)i));
    for (size_t i = 0; i < size; i++)
        ((fs_f32 *)tile)[i * 16 + lane] = key[i];
}

INLINE void store_head_q8_0(size_t size, const fs_f32 *key, const fs_f32 *value, uint8_t *tile, size_t lane,
                            uint8_t *values) {
    for (size_t i = 0; i < size; i += 32, tile += FS_Q8_KEY_BLOCK, values += FS_Q8_BLOCK) {
        uint8_t block[FS_Q8_BLOCK];
        round_saturated(value + i, values);
        round_saturated(key + i, block);
        memcpy(tile + 2 * lane, block, 2);
        UNROLLED (j, 32)
            tile[32 + 16 * (size_t)j + lane] = block[2 + j];
    }
}

KERNEL void store(FS_KERNEL_PARAMETERS) {
    const size_t size = args->head_size;
    for (size_t row = first; row < last; row++) {
        const fs_f32 *key = fs_row(args->in[0], row), *value = fs_row(args->in[3], row);
        const size_t position = fs_index(args->in[1], row), at = position % FS_PAGE;
        for (size_t head = 0; head < args->kv_heads; head++, key += size, value += size) {
            struct fs_chunk chunk = fs_chunk_of(args, row, position / FS_PAGE, head);
            uint8_t *tile = chunk.keys + at / 16 * 16 * chunk.position_bytes;
            uint8_t *values = chunk.values + at * chunk.position_bytes;
            if (args->format == FS_f16)
                store_head_f16(size, key, value, tile, at % 16, values);
            else if (args->format == FS_f32)
                store_head_f32(size, key, value, tile, at % 16, values);
            else
                store_head_q8_0(size, key, value, tile, at % 16, values);
        }
    }
}
