/* ozaki_products around a microkernel: see tile.h. A strip of A stays in L2 and a panel of B in L1, while
 * the next panel is prefetched. */

/* The quotient is rough, so a result is within 2^9 of centred. Its product with the modulus may wrap. */
INLINE void store_tile(const struct tile *tile, const vi *sums, uint8_t *to) {
    for (int row = 0; row < TILE_ROWS; row++, to += tile->sum_stride)
        UNROLLED (v, TILE_VECTORS) {
            vu sum = (vu)sums[row * TILE_VECTORS + v];
            if (tile->adds)
                sum += (vu)((vi)((vu)vi_load_u16(to + 2 * v * LANES) << 16) >> 16);
            const vu quotient = (vu)vi_round(vf_from_int((vi)sum) * tile->inverse);
            vi_store_u16(to + 2 * v * LANES, (vi)((sum - quotient * tile->modulus) & 0xffff));
        }
}

KERNEL void products(FS_KERNEL_PARAMETERS) {
    const struct fs_ozaki *z = args->more;
    const size_t rows = fs_round_up(z->a.block.count, TILE_ROWS),
                 strips = fs_ceil_div(fs_ozaki_rows(z), z->strip);
    struct tile tile = {.a_stride = z->a.stride,
                        .b_stride = z->b.stride,
                        .sum_stride = z->sum_stride,
                        .words = z->words,
                        .adds = z->term > 0};
    const size_t share = fs_ozaki_panels(TILE_COLUMNS) * z->b.stride / (z->strip / TILE_ROWS);
    for (size_t item = first; item < last; item++) {
        const size_t i = item / strips, begin = item % strips * z->strip,
                     end = fs_min(begin + z->strip, rows);
        tile.modulus = (uint32_t)z->moduli.each[i];
        tile.inverse = 1.0f / z->moduli.each[i];
        for (size_t column = 0; column < z->b.block.count; column += TILE_COLUMNS) {
            tile.b = (uint8_t *)fs_row(z->b.residues, i) + column / FS_OZAKI_PANEL * z->b.stride +
                     column % FS_OZAKI_PANEL * 4;
            uintptr_t ahead = (uintptr_t)tile.b + fs_ozaki_panels(TILE_COLUMNS) * z->b.stride;
            prepare_panels(&tile, scratch);
            for (size_t row = begin; row < end; row += TILE_ROWS) {
                uint8_t *to = (uint8_t *)fs_row(z->sums, i) + row * z->sum_stride + 2 * column;
                UNROLLED (line, TILE_ROWS)
                    __builtin_prefetch(to + (size_t)line * z->sum_stride, 1);
                for (const uintptr_t stop = ahead + share; ahead < stop; ahead += FS_LINE)
                    __builtin_prefetch((const void *)ahead, 0, 2);
                vi sums[TILE_ROWS * TILE_VECTORS];
                tile.a = (uint8_t *)fs_row(z->a.residues, i) + row * z->a.stride;
                multiply_tile(&tile, sums);
                store_tile(&tile, sums, to);
            }
        }
    }
}
