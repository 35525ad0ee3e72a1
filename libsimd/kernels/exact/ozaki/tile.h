/* A register tile of ozaki_products. An instruction set's file defines the microkernel:
 *
 * multiply_tile(tile, out)       writes the tile's int32 sums, as [row][vector]
 * prepare_panels(tile, scratch)  may rewrite the tile's panels of B, once for a strip of rows */
#include "kernels/exact/ozaki/ozaki.h"

enum {
    TILE_ROWS = LANES == 16 ? 12 : 6,
    TILE_VECTORS = LANES == 4 && REGISTERS == 32 ? 4 : 2,
    TILE_COLUMNS = TILE_VECTORS * LANES,
    PANEL_WORD = 4 * FS_OZAKI_PANEL /* bytes */
};

struct tile {
    const uint8_t *a, *b;
    size_t a_stride, b_stride, sum_stride, words;
    uint32_t modulus;
    float inverse;
    bool adds;
};
