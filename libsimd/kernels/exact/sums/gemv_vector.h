/* A row times a vector in four operations a term: an anchored sum, and a plain sum of its remainders. The
 * product of the two norms bounds the terms' magnitudes. Where the error bound does not decide the rounding,
 * the result is computed again, exactly. */

/* The addend keeps the norm above what underflow may have lost. */
KERNEL double norm_bound(const fs_f64 *x, size_t count) {
    vd squares[CHAINS] = {0};
    size_t i = 0;
    for (; i + ROUND <= count; i += ROUND)
        UNROLLED (chain, CHAINS) {
            const vd some = vd_load(x + i + chain * DOUBLES);
            squares[chain] = vd_multiply_add(some, some, squares[chain]);
        }
    for (; i < count; i += DOUBLES) {
        const vd some = vd_load_part(x + i, fs_min(count - i, DOUBLES));
        squares[0] = vd_multiply_add(some, some, squares[0]);
    }
    return __builtin_sqrt(vd_total(sum_of_chains(squares, (vd){0})) + MIN_MAGNITUDE);
}

/* An anchored sum whose lanes have yet to be added up. */
struct lanes {
    vd anchor, high, low;
};

INLINE struct lanes start_lanes(double magnitude, double addend) {
    const vd anchor = anchor_for(vd_splat(magnitude + __builtin_fabs(addend)));
    struct lanes sum = {anchor, anchor, {0}};
    sum.low = add_anchored(&sum.high, (vd){addend});
    return sum;
}

INLINE void add_product(struct lanes *sum, vd a, vd b) { sum->low += add_anchored_product(&sum->high, a, b); }

/* Writes the sum of `count` products to `out` and returns true, if its rounding is decided. */
INLINE bool try_to_round(struct lanes sum, size_t count, enum fs_rounding rounding, void *out) {
    /* The spare terms cover the last vectors, the addend, and the levels that add up the lanes. */
    const vd bound = error_bound(sum.anchor, count / DOUBLES + 10) * (double)DOUBLES;
    const vd leading = vd_splat(vd_total(sum.high - sum.anchor)), remainder = vd_splat(vd_total(sum.low));
    if (vl_any(needs_fallback(leading, remainder, bound, rounding)))
        return false;
    if (rounding == FS_TO_F32)
        *(fs_f32 *)out = (float)(leading + remainder)[0];
    else
        *(fs_f64 *)out = (leading + remainder)[0];
    return true;
}

/* One row alone, in several chains. `norms` is the product of the two norms. */
KERNEL bool try_dot(const fs_f64 *a, const fs_f64 *x, size_t count, double addend, double norms,
                    enum fs_rounding rounding, void *out) {
    struct lanes sums[CHAINS] = {start_lanes(norms, addend)};
    UNROLLED (chain, CHAINS - 1)
        sums[chain + 1] = (struct lanes){sums[0].anchor, sums[0].anchor, {0}};
    size_t i = 0;
    for (; i + ROUND <= count; i += ROUND)
        UNROLLED (chain, CHAINS)
            add_product(&sums[chain], vd_load(a + i + chain * DOUBLES), vd_load(x + i + chain * DOUBLES));
    for (; i < count; i += DOUBLES) {
        const size_t part = fs_min(count - i, DOUBLES);
        add_product(&sums[0], vd_load_part(a + i, part), vd_load_part(x + i, part));
    }
    UNROLLED (chain, CHAINS - 1)
        sums[0].high += sums[chain + 1].high - sums[0].anchor, sums[0].low += sums[chain + 1].low;
    return try_to_round(sums[0], count, rounding, out);
}

/* ---- Several rows at once ---- */

/* The rows share the vector's loads, and each is a stream from memory. */
enum { STREAMS = FS_GEMV_STREAMS };

/* Also gives the rows' norms, if `norms` is not NULL. */
INLINE void stream_rows(const uint8_t *a, size_t stride, const fs_f64 *x, size_t count, struct lanes *out,
                        double *norms) {
    struct lanes sums[STREAMS];
    vd squares[STREAMS] = {0};
    UNROLLED (row, STREAMS)
        sums[row] = out[row];
    size_t i = 0;
    for (; i + DOUBLES <= count; i += DOUBLES)
        UNROLLED (row, STREAMS) {
            const vd some = vd_load(a + (size_t)row * stride + 8 * i);
            add_product(&sums[row], some, vd_load(x + i));
            squares[row] = vd_multiply_add(some, some, squares[row]);
        }
    UNROLLED (row, STREAMS) {
        const vd some = vd_load_part(a + (size_t)row * stride + 8 * i, count - i);
        add_product(&sums[row], some, vd_load_part(x + i, count - i));
        out[row] = sums[row];
        if (norms)
            norms[row] = __builtin_sqrt(vd_total(vd_multiply_add(some, some, squares[row])) + MIN_MAGNITUDE);
    }
}

struct gemv_state {
    const struct fs_gemv *g;
    struct fs_gemv_block block;
    double vector_norms[FS_GEMV_BLOCK];
    double row_norms[STREAMS]; /* a little above those of the latest rows */
};

INLINE double addend_of(const struct gemv_state *s, size_t row, size_t vector) {
    return s->block.addends ? s->block.addends[vector * s->g->rows + row] : 0;
}

INLINE void *result_of(const struct gemv_state *s, size_t row, size_t vector) {
    return s->block.out + (vector * s->g->rows + row) * fs_rounded_bytes(s->g->rounding);
}

/* The anchors need the rows' norms. To read the matrix only once, the first vector assumes that they are like
 * those of the previous rows. It measures them as it goes, and starts again if they are not. */
KERNEL void rows_times_vector(struct gemv_state *s, size_t first, size_t vector) {
    const struct fs_gemv *g = s->g;
    const uint8_t *a = s->block.matrix + first * g->stride;
    const fs_f64 *x = s->block.x + vector * g->columns;
    struct lanes sums[STREAMS];
    for (bool estimating = !vector, again = true; again; estimating = false) {
        for (size_t row = 0; row < STREAMS; row++)
            sums[row] =
                start_lanes(s->row_norms[row] * s->vector_norms[vector], addend_of(s, first + row, vector));
        again = false;
        if (estimating) {
            double norms[STREAMS];
            stream_rows(a, g->stride, x, g->columns, sums, norms);
            for (size_t row = 0; row < STREAMS; row++) {
                again |= !(norms[row] <= s->row_norms[row] && s->row_norms[row] < 256 * norms[row]);
                s->row_norms[row] = 4 * norms[row];
            }
        } else {
            stream_rows(a, g->stride, x, g->columns, sums, NULL);
        }
    }
    for (size_t row = 0; row < STREAMS; row++)
        if (!try_to_round(sums[row], g->columns, g->rounding, result_of(s, first + row, vector)))
            fs_gemv_result(g, &s->block, first + row, vector, add_exactly);
}

/* For longer rows the error bound would rarely decide the rounding. */
enum { LONGEST_ANCHORED_ROW = 1 << 17 };

KERNEL void gemv(FS_KERNEL_PARAMETERS) {
    const struct fs_gemv *g = args->more;
    const bool anchored =
        g->rounding != FS_TO_DOUBLE_DOUBLE && g->columns && g->columns <= LONGEST_ANCHORED_ROW;
    struct gemv_state s = {.g = g};
    for (size_t item = first; item < last; item++) {
        const fs_f64 *measured = s.block.x;
        s.block = fs_gemv_block(args, item);
        for (size_t vector = 0; anchored && s.block.x != measured && vector < s.block.vectors; vector++)
            s.vector_norms[vector] = norm_bound(s.block.x + vector * g->columns, g->columns);
        size_t row = 0;
        for (; anchored && row + STREAMS <= s.block.rows; row += STREAMS)
            for (size_t vector = 0; vector < s.block.vectors; vector++)
                rows_times_vector(&s, row, vector);
        for (; row < s.block.rows; row++) {
            const fs_f64 *a = (const fs_f64 *)(s.block.matrix + row * g->stride);
            const double norm = anchored ? norm_bound(a, g->columns) : 0;
            for (size_t vector = 0; vector < s.block.vectors; vector++)
                if (!anchored ||
                    !try_dot(a, s.block.x + vector * g->columns, g->columns, addend_of(&s, row, vector),
                             norm * s.vector_norms[vector], g->rounding, result_of(&s, row, vector)))
                    fs_gemv_result(g, &s.block, row, vector, add_exactly);
        }
    }
}
