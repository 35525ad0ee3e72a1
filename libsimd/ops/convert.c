/* Conversions between float32 and the weight formats, and the embedding lookup. */
#include "ops/op.h"
#include "state/matrix.h"

static fatsimd_status lower_embed(struct fs_lowering *l) {
    FS_TRY(fs_use_matrix(l, "embed"));
    const size_t columns = l->step.args.weights.columns;
    l->step.item_ns = 2 * columns;
    FS_TRY(FS_CONNECT(l, FS_WORD * columns, FS_WORD));
    return fs_emit(l);
}

static fatsimd_status schedule_embed(FS_SCHEDULE_PARAMETERS) {
    return fs_check_indices(work->args.in[0], work->args.rows, work->args.weights.rows, "index");
}

static fatsimd_status lower_quantize(struct fs_lowering *l) {
    const size_t width = l->op->width;
    FS_TRY(fs_check_columns(l->op->format, width, &l->step.args.format));
    FS_TRY(fs_find_quantizer(l->step.args.format, &l->step.kernel));
    const struct fs_format *f = &fs_formats[l->step.args.format];
    if (fs_is_searched(f))
        l->step.item_ns = 30 * width;
    FS_TRY(FS_CONNECT(l, fs_row_bytes(f, width), FS_WORD * width));
    return fs_emit(l);
}

static fatsimd_status lower_dequantize(struct fs_lowering *l) {
    const size_t width = l->op->width;
    FS_TRY(fs_check_columns(l->op->format, width, &l->step.args.format));
    l->step.kernel = fs_find_kernel("dequantize", l->op->format);
    FS_TRY(FS_CONNECT(l, FS_WORD * width, fs_row_bytes(&fs_formats[l->step.args.format], width)));
    return fs_emit(l);
}

/* ---- The verifier's cases ---- */

static void embed_recipe(struct fs_case *c) {
    c->columns = fs_draw_length(c, c->stored.format->block, 300);
    fs_case_weights(c, c->index_limit = fs_between(&c->random, 1, 50));
    fs_case_input(c, 0, FS_WORD, fs_index_row);
    fs_case_output(c, FS_WORD * c->columns);
}

static void quantize_recipe(struct fs_case *c) {
    /* Searching for scales is slow, and the blocks of a row are independent. */
    if (c->stored.format->block > 32)
        c->call.rows = fs_min(c->call.rows, 8);
    c->call.op.format = c->stored.format->name;
    c->call.op.width = fs_draw_length(c, c->stored.format->block, 200);
    c->result = c->stored.id;
    fs_case_input(c, 0, FS_WORD * c->call.op.width, fs_float_row);
    fs_case_output(c, fs_row_bytes(c->stored.format, c->call.op.width));
}

static void dequantize_recipe(struct fs_case *c) {
    c->call.op.format = c->stored.format->name;
    c->call.op.width = fs_draw_length(c, c->stored.format->block, 300);
    fs_case_input(c, 0, fs_row_bytes(c->stored.format, c->call.op.width), fs_stored_row);
    fs_case_output(c, FS_WORD * c->call.op.width);
}

const struct fs_op fs_convert_ops[] = {
    {"embed", lower_embed, embed_recipe, .inputs = 1, .schedule = schedule_embed},
    {"quantize", lower_quantize, quantize_recipe, .inputs = 1, .ns_per_16 = 64},
    {"dequantize", lower_dequantize, dequantize_recipe, .inputs = 1, .ns_per_16 = 4},
    {0},
};
