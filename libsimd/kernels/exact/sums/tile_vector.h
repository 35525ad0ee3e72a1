/* Short sums of products, one in each lane, rounded without leaving the registers.
 *
 * A first pass over the terms gives each lane its anchor, and a second makes the anchored sum and the sum of
 * its remainders. Their error has a known bound, which decides nearly every rounding except ties and zeros.
 * Those are common in short sums, but come from terms with few bits. So a third pass, if needed, checks that
 * every product is a multiple of a unit at which nothing was rounded. The caller redoes what is still
 * undecided. */
enum { MAX_VECTORS = 4 };

struct factors {
    vd a, b;
};

/* Gives term k of one vector of a tile. */
typedef struct factors fetch_factors(const void *source, size_t k, int vector);

/* At least half of the lowest bit that is set, and no more than that. NaN for 0. */
INLINE vd lowest_bit(vd x) {
    const vlu size = (vlu)vd_abs(x);
    return (vd)((vl)((vd)size - (vd)(size & (size - 1))) | (x == 0));
}

INLINE vl needs_fallback(vd high, vd low, vd bound, enum fs_rounding rounding) {
    const vd result = high + low;
    const vl undecided = is_undecided(high, low, bound);
    if (rounding != FS_TO_F32)
        return undecided;
    return undecided |
           (is_float_midpoint(result) & ((bound != 0) | (result - high != low) | (result - low != high)));
}

/* Writes the first `count` results of a tile to `out`. Returns a bit for each that is still undecided. */
INLINE uint32_t round_tile(int vectors, fetch_factors *fetch, const void *source, size_t terms,
                           enum fs_rounding rounding, uint8_t *out, size_t count) {
    vd anchor[MAX_VECTORS], high[MAX_VECTORS], low[MAX_VECTORS], bound[MAX_VECTORS];
    UNROLLED (v, vectors)
        anchor[v] = vd_splat(MIN_MAGNITUDE);
    for (size_t k = 0; k < terms; k++)
        UNROLLED (v, vectors) {
            const struct factors f = fetch(source, k, v);
            anchor[v] = vd_multiply_add(vd_abs(f.a), vd_abs(f.b), anchor[v]);
        }
    UNROLLED (v, vectors)
        high[v] = anchor[v] = anchor_for(anchor[v]), low[v] = (vd){0};
    for (size_t k = 0; k < terms; k++)
        UNROLLED (v, vectors) {
            const struct factors f = fetch(source, k, v);
            low[v] += add_anchored_product(&high[v], f.a, f.b);
        }
    vl undecided = {0};
    UNROLLED (v, vectors) {
        high[v] -= anchor[v];
        bound[v] = error_bound(anchor[v], terms);
        undecided |= needs_fallback(high[v], low[v], bound[v], rounding);
    }

    uint32_t left = 0;
    if (vl_any(undecided)) {
        /* The remainders add up to less than 2^53 bounds, so multiples of the bound's size stay exact. */
        vl rounded[MAX_VECTORS] = {0};
        for (size_t k = 0; k < terms; k++)
            UNROLLED (v, vectors) {
                const struct factors f = fetch(source, k, v);
                rounded[v] |= lowest_bit(f.a) * lowest_bit(f.b) < bound[v];
            }
        UNROLLED (v, vectors)
            left |= vl_bits(needs_fallback(high[v], low[v], (vd)((vl)bound[v] & rounded[v]), rounding))
                    << v * DOUBLES;
    }

    uint8_t staged[MAX_VECTORS * sizeof(vd)], *to = count < (size_t)vectors * DOUBLES ? staged : out;
    UNROLLED (v, vectors)
        if (rounding == FS_TO_F32)
            vd_store_f32(to + (size_t)v * sizeof(vf_half), high[v] + low[v]);
        else
            vd_store(to + (size_t)v * sizeof(vd), high[v] + low[v]);
    if (to == out)
        return left;
    memcpy(out, staged, count * fs_rounded_bytes(rounding));
    return left & ((1u << count) - 1);
}
