/* fs_sums_scalar: the reference for the exact_* and kahan_* kernels. */
#include "kernels/exact/sums/sparse.h"
#include "kernels/exact/sums/stencil.h"

void fs_accumulate_terms(struct fs_accumulator *sum, struct fs_terms terms) {
    if (terms.floats) {
        const fs_f32 *x = (const fs_f32 *)terms.x, *y = (const fs_f32 *)terms.y;
        for (size_t i = 0; i < terms.count; i++)
            fs_accumulate(sum, y ? (double)x[i] * y[i] : x[i]);
    } else if (terms.y) {
        fs_accumulate_products(sum, terms.x, sizeof(double), terms.y, sizeof(double), terms.count);
    } else {
        for (size_t i = 0; i < terms.count; i++)
            fs_accumulate(sum, ((const fs_f64 *)terms.x)[i]);
    }
}

static void finish(const struct fs_reduction *r, const struct fs_accumulator *sum, void *out) {
    (r->root ? fs_round_root : fs_round)(sum, r->rounding, out);
}

void fs_reduce(const struct fs_args *args, size_t first, size_t last, fs_add_terms *add) {
    const struct fs_reduction *r = args->more;
    for (size_t item = first; item < last; item++) {
        const size_t row = item / r->parts, part = item % r->parts;
        const uint8_t *x = fs_row(args->in[0], row);
        const uint8_t *y = r->root ? x : args->in[1].data ? fs_row(args->in[1], row) : NULL;
        struct fs_accumulator sum = {0};
        add(&sum, fs_some_terms((struct fs_terms){x, y, r->length, r->floats}, part * r->part, r->part));
        if (r->parts == 1)
            finish(r, &sum, fs_row(args->out, row));
        else
            ((struct fs_accumulator *)fs_row(args->out, row))[part] = sum;
    }
}

static void reduce(FS_KERNEL_PARAMETERS) { fs_reduce(args, first, last, fs_accumulate_terms); }

static void join(FS_KERNEL_PARAMETERS) {
    const struct fs_reduction *r = args->more;
    for (size_t row = first; row < last; row++) {
        struct fs_accumulator sum = {0};
        for (size_t part = 0; part < r->parts; part++)
            fs_merge(&sum, (const struct fs_accumulator *)fs_row(args->in[0], row) + part);
        finish(r, &sum, fs_row(args->out, row));
    }
}

void fs_accumulate_kahan_lanes(struct fs_accumulator *sum, const float *sums, const float *corrections,
                               struct fs_terms chunk) {
    const size_t lanes = fs_min(chunk.count, FS_KAHAN_LANES);
    for (size_t lane = 0; lane < lanes; lane++)
        if (!__builtin_isfinite(sums[lane]) || !__builtin_isfinite(corrections[lane])) {
            fs_accumulate_terms(sum, chunk);
            return;
        }
    for (size_t lane = 0; lane < lanes; lane++) {
        fs_accumulate(sum, sums[lane]);
        fs_accumulate(sum, -corrections[lane]);
    }
}

/* A last, short round of the lanes is filled with zeros. */
static void add_by_kahan(struct fs_accumulator *sum, struct fs_terms terms) {
    for (size_t first = 0; first < terms.count; first += FS_KAHAN_CHUNK) {
        const struct fs_terms chunk = fs_some_terms(terms, first, FS_KAHAN_CHUNK);
        const fs_f32 *x = (const fs_f32 *)chunk.x, *y = (const fs_f32 *)chunk.y;
        float sums[FS_KAHAN_LANES] = {0}, corrections[FS_KAHAN_LANES] = {0};
        for (size_t i = 0; i < fs_round_up(chunk.count, FS_KAHAN_LANES); i++) {
            const size_t lane = i % FS_KAHAN_LANES;
            const float term = i >= chunk.count ? 0 : y ? x[i] * y[i] : x[i];
            const float corrected = term - corrections[lane], next = sums[lane] + corrected;
            corrections[lane] = (next - sums[lane]) - corrected;
            sums[lane] = next;
        }
        fs_accumulate_kahan_lanes(sum, sums, corrections, chunk);
    }
}

static void kahan(FS_KERNEL_PARAMETERS) { fs_reduce(args, first, last, add_by_kahan); }

void fs_gemv_result(const struct fs_gemv *g, const struct fs_gemv_block *block, size_t row, size_t vector,
                    fs_add_terms *add) {
    const size_t result = vector * g->rows + row;
    struct fs_accumulator sum = {0};
    if (block->addends)
        fs_accumulate(&sum, block->addends[result]);
    add(&sum, (struct fs_terms){block->matrix + row * g->stride,
                                (const uint8_t *)(block->x + vector * g->columns), g->columns, false});
    fs_round(&sum, g->rounding, block->out + result * fs_rounded_bytes(g->rounding));
}

static void gemv(FS_KERNEL_PARAMETERS) {
    for (size_t item = first; item < last; item++) {
        const struct fs_gemv_block block = fs_gemv_block(args, item);
        for (size_t row = 0; row < block.rows; row++)
            for (size_t vector = 0; vector < block.vectors; vector++)
                fs_gemv_result(args->more, &block, row, vector, fs_accumulate_terms);
    }
}

const struct fs_kernel_entry fs_sums_scalar[] = {
    {"exact_sum", reduce},
    {"exact_dot", reduce},
    {"exact_norm", reduce},
    {"exact_join", join},
    {"kahan_sum", kahan},
    {"kahan_dot", kahan},
    {"exact_gemv", gemv},
    {"exact_stencil", fs_stencil_reference},
    {"exact_convolve", fs_stencil_reference},
    {"exact_spmm", fs_sparse_reference},
    {0},
};
