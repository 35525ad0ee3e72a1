/* Lanes are neighbouring results. With many vectors those share a row of the matrix and are loaded
 * together. With few, their terms are first gathered, and a long row is a dot product of its own. */
enum { SPARSE_VECTORS = 2, SPARSE_TILE = SPARSE_VECTORS * DOUBLES, LONG_ROW = 32 };

struct sparse_row {
    const fs_f64 *values, *x;
    const uint8_t *indices;
    size_t count, vectors;
    bool wide;
};

INLINE struct sparse_row row_of(bool wide, const struct fs_sparse *s, size_t row, size_t vector) {
    const size_t start = fs_sparse_index(wide, s->starts, row);
    return (struct sparse_row){s->values + start,
                               s->x + vector,
                               (const uint8_t *)s->indices + start * (wide ? 8 : 4),
                               fs_sparse_index(wide, s->starts, row + 1) - start,
                               s->vectors,
                               wide};
}

INLINE const fs_f64 *under(const struct sparse_row *row, size_t k) {
    return row->x + fs_sparse_index(row->wide, row->indices, k) * row->vectors;
}

INLINE struct factors fetch_stored(const void *source, size_t k, int vector) {
    const struct sparse_row *row = source;
    return (struct factors){vd_splat(row->values[k]), vd_load(under(row, k) + vector * DOUBLES)};
}

/* A row's arithmetic is too long for the CPU to run ahead to the next rows' loads. So the rows of x that
 * later stored values need are prefetched, unless they follow those of an earlier row, as in a banded
 * matrix. */
INLINE void fetch_scattered(const struct fs_sparse *s, size_t first_row, size_t end_row) {
    enum { AHEAD = 64, NEAR = 256 };
    const size_t first = fs_sparse_index(s->wide, s->starts, first_row),
                 end = fs_sparse_index(s->wide, s->starts, end_row);
    if (end + AHEAD >= s->stored ||
        fs_sparse_index(s->wide, s->indices, end) - fs_sparse_index(s->wide, s->indices, first) < NEAR)
        return;
    for (size_t i = first + AHEAD; i < fs_min(end, first + 4 * AHEAD) + AHEAD; i++) {
        const fs_f64 *row = s->x + fs_sparse_index(s->wide, s->indices, i) * s->vectors;
        __builtin_prefetch(row);
        if (s->vectors > 1)
            __builtin_prefetch(row + s->vectors - 1);
    }
}

/* The last tile of a row overlaps the one before it. */
KERNEL void rows_times_many(const struct fs_sparse *s, size_t first, size_t last) {
    for (size_t row = first; row < last; row++) {
        fetch_scattered(s, row, row + 1);
        for (size_t next = 0; next < s->vectors; next += SPARSE_TILE) {
            const size_t vector = fs_min(next, s->vectors - SPARSE_TILE);
            const struct sparse_row terms = row_of(s->wide, s, row, vector);
            uint32_t open =
                round_tile(SPARSE_VECTORS, fetch_stored, &terms, terms.count, s->rounding,
                           s->out + (row * s->vectors + vector) * fs_rounded_bytes(s->rounding), SPARSE_TILE);
            for (; open; open &= open - 1)
                fs_sparse_result(s, row, vector + (size_t)__builtin_ctz(open));
        }
    }
}

KERNEL void row_alone(const struct fs_sparse *s, size_t result) {
    const struct sparse_row row = row_of(s->wide, s, result / s->vectors, result % s->vectors);
    uint8_t *out = s->out + result * fs_rounded_bytes(s->rounding);
    struct fs_accumulator sum = {.saw = FS_SAW_OTHER};
    double x[BLOCK];
    for (size_t first = 0; first < row.count; first += BLOCK) {
        const size_t count = fs_min(row.count - first, BLOCK);
        for (size_t k = 0; k < count; k++)
            x[k] = *under(&row, first + k);
        if (count == row.count &&
            try_dot(row.values, x, count, 0, norm_bound(row.values, count) * norm_bound(x, count),
                    s->rounding, out))
            return;
        add_exactly(
            &sum, (struct fs_terms){(const uint8_t *)(row.values + first), (const uint8_t *)x, count, false});
    }
    fs_round(&sum, s->rounding, out);
}

INLINE struct factors fetch_gathered(const void *source, size_t k, int vector) {
    return ((const struct factors *)source)[k * SPARSE_VECTORS + (size_t)vector];
}

/* The rows under a tile's lanes. */
struct lane_rows {
    size_t starts[SPARSE_TILE], vectors[SPARSE_TILE];
    int64_t counts[SPARSE_TILE];
    size_t most;
};

/* A lane past its row's end reads on into the next rows, and is then cleared. So nothing branches on a
 * row's length. */
INLINE void gather(bool wide, bool one_vector, const struct fs_sparse *s, const struct lane_rows *rows,
                   struct factors *terms) {
    for (size_t v = 0; v < SPARSE_VECTORS; v++) {
        vd counts = {0}, place = {0};
        UNROLLED (lane, DOUBLES)
            counts[lane] = (double)rows->counts[v * DOUBLES + (size_t)lane];
        for (size_t k = 0; k < rows->most; k++, place += 1) {
            vd a = {0}, b = {0};
            UNROLLED (lane, DOUBLES) {
                const size_t which = v * DOUBLES + (size_t)lane, at = rows->starts[which] + k;
                const size_t column = fs_sparse_index(wide, s->indices, at);
                a[lane] = s->values[at];
                b[lane] = s->x[one_vector ? column : column * s->vectors + rows->vectors[which]];
            }
            const vl within = place < counts;
            terms[k * SPARSE_VECTORS + v] = (struct factors){(vd)((vl)a & within), (vd)((vl)b & within)};
        }
    }
}

KERNEL void rows_times_few(const struct fs_sparse *shared, size_t first, size_t last) {
    const struct fs_sparse s = *shared; /* a local copy, which stores cannot alias */
    struct factors terms[LONG_ROW * SPARSE_VECTORS];
    size_t row = first, vector = 0;
    for (size_t result = first * s.vectors; result < last * s.vectors; result += SPARSE_TILE) {
        const size_t count = fs_min(last * s.vectors - result, SPARSE_TILE);
        const size_t first_row = row;
        struct lane_rows rows;
        uint32_t alone = 0;
        rows.most = 0;
        for (size_t lane = 0; lane < SPARSE_TILE; lane++) {
            const size_t which = fs_min(row, last - 1), start = fs_sparse_index(s.wide, s.starts, which);
            size_t length = fs_sparse_index(s.wide, s.starts, which + 1) - start;
            /* Reading past the end of a row is not safe for the last rows. */
            const bool fits = length <= LONG_ROW && start + LONG_ROW <= s.stored;
            alone |= (uint32_t)(!fits && length && lane < count) << lane;
            length = fits ? length : 0;
            rows.starts[lane] = fits ? start : 0, rows.counts[lane] = (int64_t)length,
            rows.vectors[lane] = vector;
            rows.most = fs_max(rows.most, length);
            if (++vector == s.vectors)
                row++, vector = 0;
        }
        fetch_scattered(&s, first_row, fs_min(row, last));
        if (s.vectors > 1)
            gather(s.wide, false, &s, &rows, terms);
        else if (s.wide)
            gather(true, true, &s, &rows, terms);
        else
            gather(false, true, &s, &rows, terms);
        uint32_t open = round_tile(SPARSE_VECTORS, fetch_gathered, terms, rows.most, s.rounding,
                                   s.out + result * fs_rounded_bytes(s.rounding), count);
        for (open |= alone; open; open &= open - 1)
            row_alone(shared, result + (size_t)__builtin_ctz(open));
    }
}

KERNEL void spmm(FS_KERNEL_PARAMETERS) {
    const struct fs_sparse *s = args->more;
    fs_sparse_items(args, first, last, s->vectors < SPARSE_TILE ? rows_times_few : rows_times_many);
}
