#include "isa/i8mm.h"

#include "kernels/exact/ozaki/tile.h"

enum { ROW_PAIRS = TILE_ROWS / 2, COLUMN_PAIRS = TILE_COLUMNS / 2 };

/* SMMLA takes two words of each of two columns. */
INLINE void prepare_panels(struct tile *tile, void *scratch) {
    vi *to = scratch;
    for (const uint8_t *b = tile->b; b < tile->b + tile->words * PANEL_WORD; b += 2 * PANEL_WORD)
        UNROLLED (v, TILE_VECTORS) {
            const int32x4_t first = (int32x4_t)vi_load(b + v * sizeof(vi)),
                            second = (int32x4_t)vi_load(b + PANEL_WORD + v * sizeof(vi));
            *to++ = (vi)vzip1q_s32(first, second);
            *to++ = (vi)vzip2q_s32(first, second);
        }
    tile->b = scratch;
}

/* Each of the 24 sums is two rows by two columns. */
KERNEL void multiply_tile(const struct tile *tile, vi *restrict out) {
    vi sums[ROW_PAIRS][COLUMN_PAIRS] = {0};
    const uint8_t *b = tile->b;
    for (size_t word = 0; word < tile->words; word += 2) {
        vi rows[ROW_PAIRS];
        UNROLLED (pair, ROW_PAIRS) {
            const uint8_t *a = tile->a + 2 * (size_t)pair * tile->a_stride + 4 * word;
            rows[pair] = (vi)vcombine_u8(vld1_u8(a), vld1_u8(a + tile->a_stride));
        }
        UNROLLED (column, COLUMN_PAIRS) {
            PIN_POINTER(b);
            const vi columns = vi_load(b);
            b += sizeof columns;
            UNROLLED (pair, ROW_PAIRS) {
                sums[pair][column] = arm_smmla(sums[pair][column], rows[pair], columns);
                PIN(sums[pair][column]);
            }
        }
    }
    UNROLLED (pair, ROW_PAIRS)
        UNROLLED (v, TILE_VECTORS) {
            const int64x2_t left = (int64x2_t)sums[pair][2 * v], right = (int64x2_t)sums[pair][2 * v + 1];
            out[2 * pair * TILE_VECTORS + v] = (vi)vzip1q_s64(left, right);
            out[(2 * pair + 1) * TILE_VECTORS + v] = (vi)vzip2q_s64(left, right);
        }
}

#include "kernels/exact/ozaki/products.h"

const struct fs_kernel_entry fs_ozaki_i8mm[] = {{"ozaki_products.int8", products}, {0}};
