#include "isa/dotprod.h"

#include "kernels/exact/ozaki/tile.h"

/* Four words of each row at once, which SDOT takes by lane: 24 sums, 6 rows and one vector of B. */
KERNEL void multiply_tile(const struct tile *tile, vi *restrict out) {
    vi sums[TILE_ROWS][TILE_VECTORS] = {0};
    const uint8_t *b = tile->b;
    for (size_t word = 0; word < tile->words; word += 4) {
        vi rows[TILE_ROWS];
        UNROLLED (row, TILE_ROWS)
            rows[row] = vi_load(tile->a + (size_t)row * tile->a_stride + 4 * word);
        UNROLLED (lane, 4)
            UNROLLED (v, TILE_VECTORS) {
                PIN_POINTER(b);
                const vi columns = vi_load(b);
                b += sizeof columns;
                UNROLLED (row, TILE_ROWS) {
                    sums[row][v] = arm_sdot_lane(sums[row][v], columns, rows[row], lane);
                    PIN(sums[row][v]);
                }
            }
    }
    UNROLLED (row, TILE_ROWS)
        UNROLLED (v, TILE_VECTORS)
            out[row * TILE_VECTORS + v] = sums[row][v];
}

#define prepare_panels(tile, scratch) ((void)0)
#include "kernels/exact/ozaki/products.h"

const struct fs_kernel_entry fs_ozaki_dotprod[] = {{"ozaki_products.int8", products}, {0}};
