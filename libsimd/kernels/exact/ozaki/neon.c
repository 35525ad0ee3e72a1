#include "isa/neon.h"

#include "kernels/exact/ozaki/tile.h"

/* SMLAL keeps a word's two products apart, so the tile's columns go in two halves of 24 sums. */
KERNEL void multiply_tile(const struct tile *tile, vi *restrict out) {
    for (size_t half = 0; half < 2; half++) {
        int32x4_t sums[TILE_ROWS][2][2] = {0};
        for (size_t word = 0; word < tile->words; word++) {
            const uint8_t *a = tile->a + 4 * word, *b = tile->b + word * PANEL_WORD + half * 2 * sizeof(vi);
            const int16x8_t columns[2] = {(int16x8_t)vi_load(b), (int16x8_t)vi_load(b + sizeof(vi))};
            UNROLLED (row, TILE_ROWS) {
                const int16x8_t x = (int16x8_t)vi_broadcast(a + (size_t)row * tile->a_stride);
                UNROLLED (v, 2) {
                    sums[row][v][0] = vmlal_s16(sums[row][v][0], vget_low_s16(columns[v]), vget_low_s16(x));
                    sums[row][v][1] = vmlal_high_s16(sums[row][v][1], columns[v], x);
                }
            }
        }
        UNROLLED (row, TILE_ROWS)
            UNROLLED (v, 2)
                out[row * TILE_VECTORS + 2 * half + v] = (vi)vpaddq_s32(sums[row][v][0], sums[row][v][1]);
    }
}

#define HAS_MICROKERNEL
#include "kernels/exact/ozaki/vector.h"

const struct fs_kernel_entry fs_ozaki_neon[] = {OZAKI_KERNELS{0}};
