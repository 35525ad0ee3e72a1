/* From logits to probabilities, and to a token. */
#include "kernels/llm/sampling/sample.h"
#include "ops/op.h"

static fatsimd_status lower_softmax(struct fs_lowering *l) {
    const size_t bytes = FS_WORD * l->op->width;
    FS_TRY(FS_CONNECT(l, bytes, bytes, l->op->in[1].buffer ? FS_WORD : FS_ABSENT));
    return fs_emit(l);
}

static fatsimd_status lower_row_to_word(struct fs_lowering *l) {
    FS_TRY(FS_CONNECT(l, FS_WORD, FS_WORD * l->op->width));
    return fs_emit(l);
}

static fatsimd_status lower_sample(struct fs_lowering *l) {
    l->step.scratch_bytes = fs_sample_scratch(l->op->width);
    FS_TRY(FS_CONNECT(l, FS_WORD, FS_WORD * l->op->width, sizeof(fatsimd_sampling)));
    return fs_emit(l);
}

/* ---- The verifier's cases ---- */

static void draw_sampling(FS_DRAW_PARAMETERS) {
    static const uint32_t top_k[] = {0, 0, 1, 5, 40};
    static const float top_p[] = {0, 0, 0.1f, 0.9f, 1}, min_p[] = {0, 0, 0.05f, 1};
    fatsimd_sampling settings = {.seed = fs_random(&c->random), .position = (uint32_t)row};
    settings.top_k = FS_PICK(&c->random, top_k);
    settings.top_p = FS_PICK(&c->random, top_p);
    settings.min_p = FS_PICK(&c->random, min_p);
    memcpy(to, &settings, bytes);
}

static void softmax_recipe(struct fs_case *c) {
    fs_row_to_row(c);
    if (!fs_one_in(&c->random, 3))
        fs_case_input(c, 1, FS_WORD, fs_positive_row);
    fs_maybe_in_place(c, 1);
}

static void logsumexp_recipe(struct fs_case *c) {
    fs_row_to_row(c);
    fs_case_output(c, FS_WORD);
}

static void argmax_recipe(struct fs_case *c) {
    logsumexp_recipe(c);
    c->compare_bytes = true;
}

static void sample_recipe(struct fs_case *c) {
    argmax_recipe(c);
    fs_case_input(c, 1, sizeof(fatsimd_sampling), draw_sampling);
}

const struct fs_op fs_sampling_ops[] = {
    {"softmax", lower_softmax, softmax_recipe, .inputs = 2, .in_place = FS_IN0, .ns_per_16 = 8},
    {"logsumexp", lower_row_to_word, logsumexp_recipe, .inputs = 1, .ns_per_16 = 8},
    {"argmax", lower_row_to_word, argmax_recipe, .inputs = 1, .ns_per_16 = 2},
    {"sample", lower_sample, sample_recipe, .inputs = 2, .ns_per_16 = 32},
    {0},
};
