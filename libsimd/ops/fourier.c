/* The wide Fourier transform. */
#include "base/memory.h"
#include "kernels/exact/fourier/fourier.h"
#include "ops/op.h"

/* A transform of SHARED_SIZE or more is shared between threads, unless the batch can have MANY_ROWS rows. */
enum { SHARED_SIZE = 4096, MANY_ROWS = 8 };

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

static fatsimd_status emit_phase(struct fs_lowering *l, struct fs_fourier *f, enum fs_fourier_phase phase) {
    const size_t items = fs_fourier_items(f, phase);
    f->phase = phase;
    return fs_emit_items(l, f, sizeof *f, items, f->size * (phase == FS_FIND_PEAK ? 1 : 20) / items);
}

static fatsimd_status lower_fft(struct fs_lowering *l) {
    const fatsimd_op *op = l->op;
    struct fs_fourier f = {.length = op->shape[0], .inverse = op->shape[1], .roots = (int)op->shape[2]};
    FS_REQUIRE(f.length && f.length <= FS_MAX_DIMENSION, "the length is %zu; it must be from 1 to %zu",
               f.length, FS_MAX_DIMENSION);
    FS_REQUIRE(op->shape[1] <= 1 && op->shape[2] <= 2, "inverse must be 0 or 1, and roots from 0 to 2");
    FS_TRY(fs_find_rounding(op->rounding, false, &f.rounding));
    FS_TRY(FS_CONNECT(l, 2 * f.length * fs_rounded_bytes(f.rounding), 2 * f.length * FS_DOUBLE));
    FS_TRY(add_tables(l->plan, &f));
    l->step.scratch_bytes = fs_fourier_line_bytes(&f);
    const size_t work_bytes = fs_round_up(fs_fourier_work_bytes(&f), FS_LINE);
    if (f.size < (op->tile ? op->tile : SHARED_SIZE) || l->plan->max_rows >= MANY_ROWS) {
        l->step.scratch_bytes += work_bytes;
        return emit_phase(l, &f, FS_EVERY_PHASE);
    }
    FS_TRY(fs_private_buffer(l->plan, work_bytes, &l->step.in[1]));
    FS_TRY(emit_phase(l, &f, FS_FIND_PEAK));
    for (enum fs_fourier_phase phase = 0; phase < FS_FIND_PEAK; phase++)
        if (fs_has_phase(&f, phase))
            FS_TRY(emit_phase(l, &f, phase));
    return FATSIMD_OK;
}

/* ---- The verifier's cases ---- */

static void fft_recipe(struct fs_case *c) {
    size_t *shape = c->call.op.shape;
    c->call.rows = fs_min(c->call.rows, 3);
    shape[0] = c->number % 2 ? 1 + fs_draw_extent(c, 9, 12) : (size_t)1 << fs_between(&c->random, 0, 6);
    shape[1] = fs_between(&c->random, 0, 1);
    shape[2] = c->number % 3;
    c->call.op.tile = c->number % 4 < 2 ? 0 : 1;
    fs_case_doubles(c, 0, 2 * shape[0]);
    fs_case_rounded(c, 2 * shape[0], 2);
}

const struct fs_op fs_fourier_ops[] = {{"wide_fft", lower_fft, fft_recipe, .inputs = 1}, {0}};
