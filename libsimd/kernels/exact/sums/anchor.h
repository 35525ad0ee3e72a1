/* Fixed-point arithmetic in floating-point registers.
 *
 * A sum that starts at an anchor, 1.5 times a power of two far above its terms, keeps the anchor's exponent.
 * So every addition rounds its term to one grid. The change in the sum is exactly that rounded term, and the
 * term less that change is a remainder of at most 2^-53 times the anchor. The sums of all lanes, less their
 * anchors, lie on the same grid and add up without error. */

/* Magnitudes below this are taken to be this, so that nothing that matters underflows. */
#define MIN_MAGNITUDE 0x1p-800

/* The anchor for terms whose magnitudes add up to about `magnitude`: from 6 to 12 times that. It is infinite
 * if that overflows or the magnitude is NaN, and all sums are then NaN. */
INLINE vd anchor_for(vd magnitude) { return (vd)((vl)magnitude & INT64_C(0x7ff) << 52) * 12; }

/* Adds the term's leading bits to the sum, and returns the exact remainder. */
INLINE vd add_anchored(vd *sum, vd term) {
    const vd next = *sum + term, step = next - *sum;
    *sum = next;
    return term - step;
}

/* The same for a product. The remainder is rounded. */
INLINE vd add_anchored_product(vd *sum, vd a, vd b) {
    const vd next = vd_multiply_add(a, b, *sum), step = next - *sum;
    *sum = next;
    return vd_product_less(a, b, step);
}

/* A bound on the error of rounding and adding up `terms` remainders. Remainder j and the sum before it err by
 * at most (j + 1) 2^-106 times the anchor. This is twice their total, which leaves room for using it in
 * rounded arithmetic. */
INLINE vd error_bound(vd anchor, size_t terms) {
    const double count = (double)(int64_t)terms + 2;
    return anchor * (count * count * 0x1p-106);
}

/* Lanes in which not every number within `bound` of high + low rounds to the same float64, and NaNs. */
INLINE vl is_undecided(vd high, vd low, vd bound) { return high + (low - bound) != high + (low + bound); }

/* Lanes in which rounding `x` once more, to float32, may differ from rounding once: its midpoints, and,
 * for simplicity, all below its normal numbers. */
INLINE vl is_float_midpoint(vd x) { return (((vl)x & 0x1fffffff) == 0x10000000) | (vd_abs(x) < 0x1p-126); }
