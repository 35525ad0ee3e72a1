/* AMX: TDPBSUD multiplies 16 tokens by 16 rows. An unpacked strip is already a B tile, and a column of
 * activation blocks an A tile. Each sub-block has its own scale, so a product is only 32 or 16 deep,
 * against the unit's 64, and its sums pass through memory. Fewer than 16 tokens take vpdpbusd. */
#include "kernels/llm/matmul/dots/broadcast.h"

/* The operand of ldtilecfg. Tile 0 is activations, 1 and 2 weights, 3 and 4 sums. */
struct tile_shapes {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
};

#define TILE_SHAPES(depth) {1, 0, {0}, {depth, 64, 64, 64, 64}, {16, depth / 4, depth / 4, 16, 16}}

/* Tile state belongs to a thread, and other libraries change it, so every call of a kernel sets it. The
 * shapes are constant data: gcc takes ldtilecfg to read eight bytes, and would drop stores to the rest. */
INLINE void configure_tiles(const struct fs_format *f) {
    static const struct tile_shapes
        __attribute__((aligned(64))) shapes[2] = {TILE_SHAPES(32), TILE_SHAPES(16)};
    _tile_loadconfig(&shapes[fs_sub_size(f) == 16]);
}

INLINE void tile_dots(DOT_PARAMETERS) {
    const vi *codes = (const vi *)p.weights + (8 * segment + first) * MR_VECTORS;
    vi sums[16][MR_VECTORS];
    /* gcc's tile loads and stores do not say which memory they touch. */
    __asm__ volatile("" : : "r"(sums) : "memory");
    _tile_loadd(0, p.x[0] + 32 * segment + 4 * first, p.x[1] - p.x[0]);
    _tile_loadd(1, codes, MR_VECTORS * sizeof(vi));
    _tile_loadd(2, codes + 1, MR_VECTORS * sizeof(vi));
    _tile_zero(3);
    _tile_zero(4);
    _tile_dpbsud(3, 0, 1);
    _tile_dpbsud(4, 0, 2);
    _tile_stored(3, &sums[0][0], sizeof sums[0]);
    _tile_stored(4, &sums[0][1], sizeof sums[0]);
    __asm__ volatile("" : : "r"(sums) : "memory");
    UNROLLED (t, 16)
        UNROLLED (v, MR_VECTORS)
            dots[t][v] = sums[t][v] + (fs_dot_offset(p.f) ? bias[t]->whole : 0);
}

INLINE void dot_of_groups(DOT_PARAMETERS) {
    if (p.tokens == 16)
        tile_dots(p, segment, first, bias, dots);
    else
        broadcast_dots(p, segment, first, bias, dots);
}
