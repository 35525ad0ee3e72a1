/* The microkernel that broadcasts a word of A against vectors of B. The including file defines
 * product_step(sum, b, a), which adds the dot product of two words to each lane. */

/* It is neither inlined nor unrolled, or gcc would spill: the int16 form needs all 16 registers. */
KERNEL void multiply_tile(const struct tile *tile, vi *restrict out) {
    size_t stride = tile->a_stride;
    const uint8_t *thirds[TILE_ROWS / 3], *b = tile->b, *const end = b + tile->words * PANEL_WORD;
    const size_t next_vector = LANES == 16 ? tile->b_stride : sizeof(vi);
    vi sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED (row, TILE_ROWS) {
        thirds[row / 3] = tile->a + (size_t)(row / 3 * 3) * stride;
        UNROLLED (v, TILE_VECTORS)
            sums[row][v] = (vi){0};
    }
    do {
        vi columns[TILE_VECTORS];
        UNROLLED (v, TILE_VECTORS) {
            columns[v] = vi_load(b + (size_t)v * next_vector);
            PIN(columns[v]);
        }
        UNROLLED (row, TILE_ROWS) {
            PIN_POINTER(thirds[row / 3]);
            const vi a = vi_broadcast(thirds[row / 3] + (size_t)(row % 3) * stride);
            UNROLLED (v, TILE_VECTORS)
                sums[row][v] = product_step(sums[row][v], columns[v], a);
        }
        UNROLLED (third, TILE_ROWS / 3)
            thirds[third] += 4;
    } while ((b += PANEL_WORD) < end);
    UNROLLED (row, TILE_ROWS)
        UNROLLED (v, TILE_VECTORS)
            out[row * TILE_VECTORS + v] = sums[row][v];
}
