/* The shapes and inputs of each operation's cases. They follow no variant's constants, so tuning a
 * kernel does not move a digest. A new operation needs a row in `recipes`; a new format or variant
 * needs nothing. */
#include "base/status.h"
#include "verify/exact.h"

enum { WORD = 4 };

/* ---- Inputs ---- */

static void floats(struct fs_case *c, size_t row, void *to, size_t bytes) {
    (void)row;
    fs_draw_floats(&c->random, c->theme.mood, to, bytes / WORD);
}

static void stored(struct fs_case *c, size_t row, void *to, size_t bytes) {
    (void)row;
    fs_draw_stored(&c->random, c->theme.mood, &c->stored, to, bytes);
}

static void index_below_limit(struct fs_case *c, size_t row, void *to, size_t bytes) {
    (void)bytes;
    *(fs_i32 *)to = (int32_t)(row == 1 ? c->index_limit - 1 : fs_between(&c->random, 0, c->index_limit - 1));
}

/* From 2^-12 up to 2: RoPE's frequencies, or an inverse temperature. */
static void positive_floats(struct fs_case *c, size_t row, void *to, size_t bytes) {
    (void)row;
    for (size_t i = 0; i < bytes / WORD; i++)
        ((fs_f32 *)to)[i] = __builtin_fabsf(fs_draw_float(&c->random, bytes == WORD ? -2 : -12, 0));
}

static void sampling(struct fs_case *c, size_t row, void *to, size_t bytes) {
    static const uint32_t top_k[] = {0, 0, 1, 5, 40};
    static const float top_p[] = {0, 0, 0.1f, 0.9f, 1}, min_p[] = {0, 0, 0.05f, 1};
    fatsimd_sampling settings = {.seed = fs_random(&c->random), .position = (uint32_t)row};
    settings.top_k = FS_PICK(&c->random, top_k);
    settings.top_p = FS_PICK(&c->random, top_p);
    settings.min_p = FS_PICK(&c->random, min_p);
    memcpy(to, &settings, bytes);
}

/* ---- Shapes ---- */

/* A row's length in whole blocks. A long one has from `long_from` to twice as many values. */
static size_t draw_length(struct fs_case *c, size_t block, size_t long_from) {
    if (c->theme.length == FS_EMPTY) {
        if (!fs_one_in(&c->random, 3))
            return 0;
        c->call.rows = 0;
    }
    size_t least = c->theme.length == FS_LONG ? long_from : 1;
    size_t most = c->theme.length == FS_LONG ? 2 * long_from : block == 1 ? 70 : 3 * block;
    return fs_round_up(fs_between(&c->random, least, most), block);
}

static void take_input(struct fs_case *c, size_t input, size_t bytes, fs_draw_row *draw) {
    c->call.in[input] = fs_input(c->call.rows, bytes, draw);
}

static void give_output(struct fs_case *c, size_t bytes) { c->call.out = fs_output(c->call.rows, bytes); }

static void maybe_in_place(struct fs_case *c, size_t inputs) {
    size_t input = fs_between(&c->random, 0, 2 * inputs - 1);
    c->call.in_place = input < inputs ? &c->call.in[input] : NULL;
}

static void take_weights(struct fs_case *c, size_t rows) {
    c->weights = fs_input(rows, fs_row_bytes(c->stored.format, c->columns), stored);
}

/* ---- Recipes ---- */

/* A slab of k is at most 384 floats or 1,344 integer weights, so a long row has several. One token
 * reads four panels at once, so it gets more than 64 rows. */
static void matmul(struct fs_case *c) {
    static const size_t tiles[] = {0, 1, 24, 48}, prefetches[] = {0, 64, 4096};
    const struct fs_format *f = c->stored.format;
    c->columns = draw_length(c, f->block, fs_is_float(f) ? 400 : 1400);
    size_t rows = c->theme.batch == FS_ONE_ROW  ? fs_between(&c->random, 65, 170)
                  : c->theme.length == FS_SHORT ? fs_between(&c->random, 1, 100)
                                                : fs_between(&c->random, 17, 70);
    if (c->theme.length == FS_EMPTY && fs_one_in(&c->random, 4)) {
        rows = 0;
        c->columns = f->block;
    }
    take_weights(c, rows);
    c->call.op.tile = c->theme.mood == FS_TAME ? 24 : FS_PICK(&c->random, tiles);
    c->call.op.prefetch = FS_PICK(&c->random, prefetches);
    take_input(c, 0, WORD * c->columns, floats);
    give_output(c, WORD * rows);
}

static void embed(struct fs_case *c) {
    c->columns = draw_length(c, c->stored.format->block, 300);
    take_weights(c, c->index_limit = fs_between(&c->random, 1, 50));
    take_input(c, 0, WORD, index_below_limit);
    give_output(c, WORD * c->columns);
}

static void quantize(struct fs_case *c) {
    /* Searching for scales is slow, and the blocks of a row are independent. */
    if (c->stored.format->block > 32)
        c->call.rows = fs_min(c->call.rows, 8);
    c->call.op.format = c->stored.format->name;
    c->call.op.width = draw_length(c, c->stored.format->block, 200);
    c->result = c->stored.id;
    take_input(c, 0, WORD * c->call.op.width, floats);
    give_output(c, fs_row_bytes(c->stored.format, c->call.op.width));
}

static void dequantize(struct fs_case *c) {
    c->call.op.format = c->stored.format->name;
    c->call.op.width = draw_length(c, c->stored.format->block, 300);
    take_input(c, 0, fs_row_bytes(c->stored.format, c->call.op.width), stored);
    give_output(c, WORD * c->call.op.width);
}

static void row_to_row(struct fs_case *c) {
    c->call.op.width = draw_length(c, 1, 500);
    take_input(c, 0, WORD * c->call.op.width, floats);
    give_output(c, WORD * c->call.op.width);
}

static void gather(struct fs_case *c) {
    row_to_row(c);
    c->index_limit = c->call.rows;
    take_input(c, 1, WORD, index_below_limit);
}

static void two_rows(struct fs_case *c) {
    row_to_row(c);
    c->call.op.value = fs_one_in(&c->random, 4) ? 0 : 0x1.5p-17f;
    take_input(c, 1, WORD * c->call.op.width, floats);
    maybe_in_place(c, 2);
}

static void one_row(struct fs_case *c) {
    row_to_row(c);
    c->call.op.value = __builtin_fabsf(fs_draw_float(&c->random, -2, 5));
    maybe_in_place(c, 1);
}

static void layernorm(struct fs_case *c) {
    two_rows(c);
    take_input(c, 2, WORD * c->call.op.width, floats);
    maybe_in_place(c, 1);
}

static void rmsnorm_heads(struct fs_case *c) {
    fatsimd_op *op = &c->call.op;
    op->head_size = draw_length(c, 1, 100);
    op->heads = fs_between(&c->random, 1, 4);
    op->value = 0x1.5p-17f;
    for (size_t input = 0; input < 2; input++)
        take_input(c, input, WORD * op->heads * op->head_size, floats);
    give_output(c, c->call.in[0].bytes);
    maybe_in_place(c, 1);
}

static void route(struct fs_case *c) {
    fatsimd_op *op = &c->call.op;
    op->width = fs_max(draw_length(c, 1, 100), 1);
    op->chosen = fs_between(&c->random, 1, fs_min(op->width, 20));
    op->value = fs_one_in(&c->random, 3) ? 0 : 1;
    take_input(c, 0, WORD * op->width, floats);
    give_output(c, 2 * WORD * op->chosen);
}

static void combine(struct fs_case *c) {
    fatsimd_op *op = &c->call.op;
    op->width = draw_length(c, 1, 100);
    op->chosen = fs_between(&c->random, 1, 8);
    take_input(c, 0, WORD * op->chosen * op->width, floats);
    take_input(c, 1, WORD * op->chosen, floats);
    give_output(c, WORD * op->width);
}

static void softmax(struct fs_case *c) {
    row_to_row(c);
    if (!fs_one_in(&c->random, 3))
        take_input(c, 1, WORD, positive_floats);
    maybe_in_place(c, 1);
}

static void row_to_float(struct fs_case *c) {
    row_to_row(c);
    give_output(c, WORD);
}

static void row_to_index(struct fs_case *c) {
    row_to_float(c);
    c->gives_indices = true;
}

static void sample(struct fs_case *c) {
    row_to_index(c);
    take_input(c, 1, sizeof(fatsimd_sampling), sampling);
}

static void rope(struct fs_case *c) {
    fatsimd_op *op = &c->call.op;
    op->width = 2 * draw_length(c, 1, 32);
    op->head_size = op->width + (fs_one_in(&c->random, 2) ? 0 : fs_between(&c->random, 1, 37));
    op->heads = fs_between(&c->random, 1, 4);
    c->index_limit = c->theme.mood == FS_TAME ? 4096 : (size_t)1 << 24;
    take_input(c, 0, WORD * op->heads * op->head_size, floats);
    take_input(c, 1, WORD, index_below_limit);
    take_input(c, 2, WORD * op->width / 2, positive_floats);
    give_output(c, c->call.in[0].bytes);
    maybe_in_place(c, 1);
}

/* Only the chunks of one or two long rows are joined in a step of their own. */
static void join(struct fs_case *c) {
    c->theme.length = c->theme.length == FS_EMPTY ? FS_EMPTY : FS_LONG;
    c->call.rows = fs_min(c->call.rows, 2);
    fs_attention_recipe(c);
}

/* The first row whose `operation` is the registry's name, or that name without its format, applies. A
 * step that lowering adds is tested through a public operation, with formats that use all that it writes. */
static const struct recipe {
    const char *operation;
    void (*follow)(struct fs_case *c);
    const char *through, *formats[4];
} recipes[] = {
    {"quantize.a32", matmul, "matmul", {"q8_0", "q4_0", "q4_1", "q5_0"}},
    {"quantize.a256", matmul, "matmul", {"q2_k", "q4_k", "q6_k", "iq4_xs"}},
    {"angles", rope, "rope_halves", {0}},
    {"join", join, "attention", {"f16", "f16", "f16", "q8_0"}},
    {"store", fs_attention_recipe, "attention", {0}},
#define PUBLIC(name, recipe) {#name, recipe, #name, {0}}
    PUBLIC(attention, fs_attention_recipe),
    PUBLIC(matmul, matmul),
    PUBLIC(embed, embed),
    PUBLIC(quantize, quantize),
    PUBLIC(dequantize, dequantize),
    PUBLIC(gather, gather),
    PUBLIC(add, two_rows),
    PUBLIC(rmsnorm, two_rows),
    PUBLIC(silu_gate, two_rows),
    PUBLIC(gelu_gate, two_rows),
    PUBLIC(softmax, softmax),
    PUBLIC(logsumexp, row_to_float),
    PUBLIC(argmax, row_to_index),
    PUBLIC(sample, sample),
    PUBLIC(rope_pairs, rope),
    PUBLIC(rope_halves, rope),
    PUBLIC(exact_sum, fs_reduction_recipe),
    PUBLIC(exact_dot, fs_reduction_recipe),
    PUBLIC(exact_norm, fs_reduction_recipe),
    PUBLIC(kahan_sum, fs_reduction_recipe),
    PUBLIC(kahan_dot, fs_reduction_recipe),
    {"exact_join", fs_reduction_recipe, "exact_dot", {0}},
    PUBLIC(exact_gemv, fs_gemv_recipe),
    PUBLIC(rmsnorm_heads, rmsnorm_heads),
    PUBLIC(layernorm, layernorm),
    PUBLIC(gelu, one_row),
    PUBLIC(scale, one_row),
    PUBLIC(soft_cap, one_row),
    PUBLIC(route, route),
    PUBLIC(combine, combine),
    PUBLIC(exact_stencil, fs_stencil_recipe),
    PUBLIC(exact_convolve, fs_convolve_recipe),
    PUBLIC(exact_spmm, fs_spmm_recipe),
    PUBLIC(wide_fft, fs_fft_recipe),
    PUBLIC(lu_factor, fs_lu_recipe),
    {"lu_update", fs_lu_recipe, "lu_factor", {0}},
    PUBLIC(lu_solve, fs_lu_recipe),
};

fatsimd_status fs_follow_recipe(struct fs_case *c, const char *operation) {
    for (const struct recipe *recipe = recipes; recipe < recipes + FS_COUNT(recipes); recipe++) {
        const size_t length = strlen(recipe->operation);
        if (strncmp(operation, recipe->operation, length) || (operation[length] && operation[length] != '.'))
            continue;
        const char *name = recipe->formats[0]  ? recipe->formats[c->number % FS_COUNT(recipe->formats)]
                           : operation[length] ? operation + length + 1
                                               : "f32";
        enum fs_format_id format;
        FS_TRY(fs_find_format(name, &format));
        fs_dissect(format, &c->stored);
        c->call.op.name = recipe->through;
        recipe->follow(c);
        return FATSIMD_OK;
    }
    return FS_FAIL(FATSIMD_UNSUPPORTED, "the operation has no recipe for test cases");
}
