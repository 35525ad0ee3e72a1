/* ozaki_products.int8 for fs_ozaki_avxvnni and fs_ozaki_avx512vnni. vpdpbusd takes one side as unsigned. */
#include "kernels/exact/ozaki/tile.h"

#define product_step x86_dpbusd
#include "kernels/exact/ozaki/broadcast.h"

/* A negative residue plus its modulus is congruent, and fits an unsigned byte. */
INLINE void prepare_panels(struct tile *tile, uint8_t *to) {
    for (size_t panel = 0; panel < fs_ozaki_panels(TILE_COLUMNS); panel++)
        for (size_t at = 0; at < tile->words * PANEL_WORD; at += sizeof(vi)) {
            const vi8 x = (vi8)vi_load(tile->b + panel * tile->b_stride + at);
            *(vu8 *)(to + panel * tile->b_stride + at) = (vu8)x + ((vu8)(x < 0) & (uint8_t)tile->modulus);
        }
    tile->b = to;
}

#include "kernels/exact/ozaki/products.h"
