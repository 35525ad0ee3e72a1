/* Checks the exact operations and turns them into steps. */
#include "base/memory.h"
#include "kernels/exact/fourier/fourier.h"
#include "kernels/exact/lu/lu.h"
#include "kernels/exact/sums/sparse.h"
#include "kernels/exact/sums/stencil.h"
#include "runtime/lower.h"

enum { DOUBLE = 8, DEFAULT_PART = 1 << 16, ROUNDING_NS = 100 };

/* Sizes saturate at what would read as FS_UNUSED. */
static size_t bytes_of(size_t count, size_t each) { return fs_min(fs_mul(count, each), SIZE_MAX / 2); }

fatsimd_status fs_find_rounding(const char *name, enum fs_rounding *rounding) {
    static const char *const names[] = {"f64", "f32", "double-double"};
    for (*rounding = 0; *rounding < FS_COUNT(names); ++*rounding)
        if (!name || !strcmp(name, names[*rounding]))
            return FATSIMD_OK;
    return FS_FAIL(FATSIMD_UNSUPPORTED, "the rounding is '%.64s'; it must be f64, f32 or double-double",
                   name);
}

static fatsimd_status find_one_float(const char *name, enum fs_rounding *rounding) {
    FS_TRY(fs_find_rounding(name, rounding));
    FS_REQUIRE(*rounding != FS_TO_DOUBLE_DOUBLE, "the rounding must be f64 or f32");
    return FATSIMD_OK;
}

/* Appends a step with `items` in each row. */
static fatsimd_status add_parts(fatsimd_plan *plan, const void *more, size_t bytes, size_t items,
                                size_t item_ns, struct fs_step *step) {
    FS_TRY(fs_attach(plan, more, bytes, step));
    step->kind = FS_PARTS;
    step->row_items = items;
    step->row_ns = fs_min(item_ns, (size_t)1 << 40);
    return fs_plan_add_step(plan, step);
}

/* ---- Dense sums ---- */

/* The accumulators of a row's parts lie in a buffer of their own. */
static fatsimd_status add_parts_and_join(fatsimd_plan *plan, const struct fs_reduction *r, size_t item_ns,
                                         struct fs_step *step) {
    struct fs_port sums = {.bytes = bytes_of(r->parts, sizeof(struct fs_accumulator))};
    FS_TRY(
        fs_plan_add_buffer(plan, (struct fs_buffer){FS_DERIVED, sums.bytes, NULL, SIZE_MAX}, &sums.buffer));
    struct fs_step join = *step;
    step->out = join.in[0] = sums;
    join.in[1] = (struct fs_port){0};
    join.operation = fs_find_operation("exact_join", NULL);
    FS_TRY(add_parts(plan, r, sizeof *r, r->parts, item_ns, step));
    return add_parts(plan, r, sizeof *r, 1, r->parts, &join);
}

fatsimd_status fs_lower_reduction(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    const bool kahan = !strncmp(op->name, "kahan", 5), two = strstr(op->name, "_dot");
    struct fs_reduction r = {.length = op->shape[0],
                             .floats = op->format && !strcmp(op->format, "f32"),
                             .root = !strcmp(op->name, "exact_norm")};
    FS_REQUIRE(r.floats || (!kahan && (!op->format || !strcmp(op->format, "f64"))), "the format must be %s",
               kahan ? "f32" : "f64 or f32");
    FS_TRY((r.root ? find_one_float : fs_find_rounding)(op->rounding, &r.rounding));
    const size_t bytes = bytes_of(r.length, r.floats ? 4 : DOUBLE);
    FS_TRY(fs_connect(plan, op, fs_rounded_bytes(r.rounding),
                      (size_t[]){bytes, two ? bytes : FS_UNUSED, FS_UNUSED, FS_UNUSED}, step));
    r.part = fs_round_up(op->tile ? op->tile : DEFAULT_PART, kahan ? FS_KAHAN_CHUNK : 1);
    r.parts = fs_max(fs_ceil_div(r.length, r.part), 1);
    const size_t item_ns = fs_min(r.length, r.part) / 4 + ROUNDING_NS;
    return r.parts == 1 ? add_parts(plan, &r, sizeof r, 1, item_ns, step)
                        : add_parts_and_join(plan, &r, item_ns, step);
}

fatsimd_status fs_lower_gemv(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    struct fs_gemv g = {.rows = op->shape[0], .columns = op->shape[1], .vectors = op->shape[2]};
    const size_t row_bytes = bytes_of(g.columns, DOUBLE), results = fs_mul(g.rows, g.vectors);
    g.stride = op->shape[3] ? op->shape[3] : row_bytes;
    FS_TRY(fs_find_rounding(op->rounding, &g.rounding));
    const size_t matrix = g.rows && g.columns ? bytes_of(g.rows - 1, g.stride) + row_bytes : 0;
    FS_TRY(fs_connect(plan, op, bytes_of(results, fs_rounded_bytes(g.rounding)),
                      (size_t[]){matrix, bytes_of(g.vectors, row_bytes),
                                 op->in[2].buffer ? bytes_of(results, DOUBLE) : FS_UNUSED, FS_UNUSED},
                      step));
    g.stride = matrix ? g.stride : 0;
    g.row_block = g.columns > DEFAULT_PART / FS_GEMV_BLOCK ? FS_GEMV_STREAMS : FS_GEMV_BLOCK;
    const size_t block = fs_min(g.rows, g.row_block) * fs_min(g.vectors, FS_GEMV_BLOCK);
    return add_parts(plan, &g, sizeof g, fs_gemv_items(&g), block * (g.columns / 4 + 16), step);
}

/* ---- Stencils ---- */

static size_t volume(size_t channels, const size_t sizes[3]) {
    return fs_mul(fs_mul(channels, sizes[0]), fs_mul(sizes[1], sizes[2]));
}

static fatsimd_status add_stencil(fatsimd_plan *plan, const fatsimd_op *op, struct fs_stencil *s,
                                  struct fs_step *step) {
    const size_t taps = volume(s->channels, s->weights);
    FS_REQUIRE(taps && taps <= FS_MAX_DIMENSION, "there are %zu weights; there must be from 1 to %zu", taps,
               FS_MAX_DIMENSION);
    FS_TRY(find_one_float(op->rounding, &s->rounding));
    const size_t fill = s->boundary == FS_CONSTANT_FILL ? DOUBLE * s->channels : FS_UNUSED;
    FS_TRY(fs_connect(
        plan, op, bytes_of(volume(1, s->out), fs_rounded_bytes(s->rounding)),
        (size_t[]){bytes_of(volume(s->channels, s->grid), DOUBLE), DOUBLE * taps, fill, FS_UNUSED}, step));
    s->segment = fs_round_up(fs_even_part(s->out[2], FS_SEGMENT), FS_SEGMENT_STEP);
    step->scratch_bytes = fs_stencil_scratch(s);
    return add_parts(plan, s, sizeof *s, fs_stencil_items(s), s->segment * (taps / 8 + 1), step);
}

fatsimd_status fs_lower_stencil(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    static const char *const modes[] = {"reflect", "constant", "nearest", "mirror", "wrap"};
    struct fs_stencil s = {.channels = op->shape[0]};
    while (op->format && strcmp(op->format, modes[s.boundary]))
        if (++s.boundary == FS_COUNT(modes))
            return FS_FAIL(FATSIMD_UNSUPPORTED, "the boundary is '%.64s'; fatsimd.h lists them", op->format);
    for (int axis = 0; axis < 3; axis++) {
        s.out[axis] = s.grid[axis] = op->shape[1 + axis];
        s.weights[axis] = op->shape[4 + axis];
        s.before[axis] = s.weights[axis] / 2;
    }
    return add_stencil(plan, op, &s, step);
}

fatsimd_status fs_lower_convolve(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    const size_t n = op->shape[1], m = op->shape[2], first = op->shape[3], count = op->shape[4];
    FS_REQUIRE(
        first < m && fs_add(first, count) < fs_add(n, m),
        "%zu results from number %zu on are asked for; the first must be below %zu, and the last below %zu",
        count, first, m, n + m - 1);
    struct fs_stencil s = {.channels = op->shape[0],
                           .grid = {1, 1, n},
                           .weights = {1, 1, m},
                           .before = {0, 0, m - 1 - first},
                           .out = {1, 1, count},
                           .boundary = FS_CONVOLUTION};
    return add_stencil(plan, op, &s, step);
}

/* ---- Sparse matrices ---- */

/* Without a branch for each index, since this is a pass over a third of the matrix. */
static bool any_outside(const struct fs_sparse *s) {
    if (!s->wide && s->columns <= INT32_MAX) {
        int32_t signs = 0;
        for (size_t i = 0; i < s->stored; i++) {
            const uint32_t index = (uint32_t)((const fs_i32 *)s->indices)[i];
            signs |= (int32_t)(index | ((uint32_t)s->columns - 1 - index));
        }
        return signs < 0;
    }
    size_t signs = 0;
    for (size_t i = 0; i < s->stored; i++) {
        const size_t index = fs_sparse_index(s->wide, s->indices, i);
        signs |= index | (s->columns - 1 - index);
    }
    return signs >> 63;
}

static fatsimd_status check_sparse(const struct fs_args *args) {
    for (size_t problem = 0; problem < args->rows; problem++) {
        const struct fs_sparse s = fs_sparse_problem(args, problem);
        for (size_t row = 0, before = 0; row <= s.rows; row++) {
            const size_t start = fs_sparse_index(s.wide, s.starts, row);
            FS_REQUIRE(before <= start && start <= s.stored,
                       "indptr[%zu] is %td; the entries must rise from 0 to the %zu stored values", row,
                       (ptrdiff_t)start, s.stored);
            before = start;
        }
        for (size_t i = 0, suspects = any_outside(&s) ? s.stored : 0; i < suspects; i++)
            FS_REQUIRE(fs_sparse_index(s.wide, s.indices, i) < s.columns,
                       "indices[%zu] is %td, but the matrix has %zu columns", i,
                       (ptrdiff_t)fs_sparse_index(s.wide, s.indices, i), s.columns);
    }
    return FATSIMD_OK;
}

fatsimd_status fs_lower_spmm(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    struct fs_sparse s = {.rows = op->shape[0],
                          .columns = op->shape[1],
                          .vectors = op->shape[2],
                          .stored = op->shape[3],
                          .wide = op->format && !strcmp(op->format, "i64")};
    FS_REQUIRE(s.wide || !op->format || !strcmp(op->format, "i32"), "the format must be i32 or i64");
    FS_TRY(find_one_float(op->rounding, &s.rounding));
    const size_t index = s.wide ? 8 : 4;
    FS_TRY(fs_connect(plan, op, bytes_of(fs_mul(s.rows, s.vectors), fs_rounded_bytes(s.rounding)),
                      (size_t[]){bytes_of(s.stored, DOUBLE), bytes_of(s.stored, index),
                                 bytes_of(fs_add(s.rows, 1), index),
                                 bytes_of(fs_mul(s.columns, s.vectors), DOUBLE)},
                      step));
    const size_t items = s.vectors ? fs_ceil_div(s.rows, FS_SPARSE_ROWS) : 0;
    step->check = check_sparse;
    return add_parts(plan, &s, sizeof s, items, (s.stored + s.rows) / fs_max(items, 1) * (1 + s.vectors / 4),
                     step);
}

/* ---- The Fourier transform ---- */

/* From this size on, threads share each transform of a small batch. */
enum { SHARED_SIZE = 4096, FEW_ROWS = 8 };

static fatsimd_status add_tables(fatsimd_plan *plan, struct fs_fourier *f) {
    const size_t bytes = fs_size_fourier(f) * sizeof(struct fs_root);
    struct fs_root *zeros = fs_allocate(bytes, "a transform's tables");
    fatsimd_buffer tables;
    const fatsimd_status status =
        zeros ? fatsimd_plan_constant(plan, zeros, bytes, &tables) : FATSIMD_NO_MEMORY;
    fs_free(zeros);
    if (!status)
        fs_prepare_fourier(f, (struct fs_root *)plan->buffers[tables].constant);
    return status;
}

static fatsimd_status add_phase(fatsimd_plan *plan, struct fs_fourier *f, enum fs_fourier_phase phase,
                                struct fs_step *step) {
    const size_t items = fs_fourier_items(f, f->phase = phase);
    return add_parts(plan, f, sizeof *f, items, f->size * (phase == FS_FIND_PEAK ? 1 : 20) / items, step);
}

fatsimd_status fs_lower_fft(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    struct fs_fourier f = {.length = op->shape[0], .inverse = op->shape[1], .roots = (int)op->shape[2]};
    FS_REQUIRE(f.length && f.length <= FS_MAX_DIMENSION, "the length is %zu; it must be from 1 to %zu",
               f.length, FS_MAX_DIMENSION);
    FS_REQUIRE(op->shape[1] <= 1 && op->shape[2] <= 2, "inverse must be 0 or 1, and roots from 0 to 2");
    FS_TRY(find_one_float(op->rounding, &f.rounding));
    FS_TRY(fs_connect(plan, op, 2 * f.length * fs_rounded_bytes(f.rounding),
                      (size_t[]){2 * f.length * DOUBLE, FS_UNUSED, FS_UNUSED, FS_UNUSED}, step));
    FS_TRY(add_tables(plan, &f));
    step->scratch_bytes = fs_fourier_line_bytes(&f);
    const size_t work_bytes = fs_round_up(fs_fourier_work_bytes(&f), FS_LINE);
    if (f.size < (op->tile ? op->tile : SHARED_SIZE) || plan->max_rows >= FEW_ROWS) {
        step->scratch_bytes += work_bytes;
        return add_phase(plan, &f, FS_EVERY_PHASE, step);
    }
    step->in[1].bytes = work_bytes;
    FS_TRY(fs_plan_add_buffer(plan, (struct fs_buffer){FS_DERIVED, work_bytes, NULL, SIZE_MAX},
                              &step->in[1].buffer));
    FS_TRY(add_phase(plan, &f, FS_FIND_PEAK, step));
    for (enum fs_fourier_phase phase = 0; phase < FS_FIND_PEAK; phase++)
        if (fs_has_phase(&f, phase))
            FS_TRY(add_phase(plan, &f, phase, step));
    return FATSIMD_OK;
}

/* ---- Elimination ---- */

static size_t factor_bytes(size_t order) { return bytes_of(fs_mul(order, fs_add(order, 1)), DOUBLE); }

fatsimd_status fs_lower_lu_factor(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    const size_t n = op->shape[0];
    FS_TRY(fs_connect(plan, op, factor_bytes(n),
                      (size_t[]){bytes_of(fs_mul(n, n), DOUBLE), FS_UNUSED, FS_UNUSED, FS_UNUSED}, step));
    struct fs_step update = *step;
    update.operation = fs_find_operation("lu_update", NULL);
    for (struct fs_lu lu = {.order = n}; lu.first < n; lu.first += FS_LU_PANEL) {
        const size_t products = (n - lu.first) * FS_LU_PANEL * fs_min(n, FS_LU_PANEL);
        FS_TRY(add_parts(plan, &lu, sizeof lu, 1, products / 256, step));
        FS_TRY(add_parts(plan, &lu, sizeof lu, fs_lu_update_items(&lu), products / 16, &update));
    }
    return FATSIMD_OK;
}

fatsimd_status fs_lower_lu_solve(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    const struct fs_lu lu = {.order = op->shape[0], .sides = op->shape[1]};
    const size_t bytes = bytes_of(fs_mul(lu.order, lu.sides), DOUBLE);
    FS_TRY(
        fs_connect(plan, op, bytes, (size_t[]){factor_bytes(lu.order), bytes, FS_UNUSED, FS_UNUSED}, step));
    return add_parts(plan, &lu, sizeof lu, lu.order ? lu.sides : 0, lu.order * lu.order / 128, step);
}
