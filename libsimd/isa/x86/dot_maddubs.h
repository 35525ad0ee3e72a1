/* Byte dot products without VNNI. This file also documents the dot vocabulary.
 *
 * A lane holds four weights of one row, and meets four broadcast activations in [-127, 127].
 * A dot is started from the activations' bias, stepped once for each group of four, and finished.
 *
 * Narrow weights are unsigned codes of at most 63: the value plus the format's offset. pmaddubsw then
 * gives at most 2 * 63 * 127 and cannot saturate. Its results are added in int16, starting from the
 * bias, which is -offset times the activations' sum. The running sum may wrap, but the final one is
 * exact if the true one fits, which DOT_STEPS ensures.
 *
 * Wide weights are any int8. They are multiplied as |w| times (a with the sign of w), at most
 * 2 * 128 * 127, and widened at every step. */

/* How many steps a narrow dot may take if no value exceeds `peak` in magnitude. */
#define DOT_STEPS(peak) (32767 / (2 * 127 * (peak)))

/* The rows of a batch that one microkernel call takes: what fits the registers. */
enum { NARROW_NR = LANES == 16 ? 8 : LANES == 8 ? 6 : 4, WIDE_NR = LANES == 16 ? 6 : LANES == 8 ? 4 : 3 };

INLINE vi narrow_start(const int16_t halves[2], const int32_t *whole) {
    (void)whole;
    return vi_broadcast(halves);
}

INLINE vi narrow_step(vi dot, vi codes, vi x) { return (vi)((vu16)dot + (vu16)x86_maddubs(codes, x)); }
/* Byte `index` of each lane less `offset`, as narrow_finish_scaled takes a scale. */
INLINE vi narrow_scale(vi four, int index, int offset) {
    return (vi)((vi16)vi_byte_pair(four, index, index) - (int16_t)offset);
}
INLINE vi narrow_finish_scaled(vi dot, vi scale) { return vi_dot_pairs(dot, scale); }
INLINE vi narrow_finish(vi dot) { return vi_dot_pairs(dot, vi_splat(0x00010001)); }

/* A step takes wide weights as this many vectors, which a tile prepares once. */
enum { WIDE_PARTS = 2 };

INLINE vi wide_part(vi values, int part) { return part ? x86_abs8(values) : values; }

INLINE vi wide_start(const int32_t *whole) {
    (void)whole;
    return (vi){0};
}

INLINE vi wide_step(vi dot, const vi parts[WIDE_PARTS], vi x) {
    return dot + narrow_finish(x86_maddubs(parts[1], x86_sign8(x, parts[0])));
}
