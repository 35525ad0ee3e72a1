/* A pick is one of the experts that a row has chosen. Picks are sorted by expert and cut into groups, and
 * an item is a pair of panels of a group's expert. A thread copies a group's inputs side by side, has
 * matmul multiply them, and copies the results to their rows. Every output of matmul is the same chain
 * whatever is computed beside it, so the grouping cannot change a bit. */
#include "runtime/experts.h"

#include "base/status.h"
#include "kernels/llm/matmul/matmul.h"

enum {
    GROUP = 96,                     /* the most picks */
    OUTPUTS = 256,                  /* the most of each pick that one call computes */
    LANDING = 4 * OUTPUTS + FS_LINE /* their stride: an odd number of lines */
};

struct pick {
    uint32_t row, slot;
};

struct group {
    size_t expert, picks;
    const struct pick *first;
};

struct workspace {
    struct group *groups;
    size_t *ends; /* of each expert's picks */
    struct pick *picks;
};

static size_t most_groups(const struct fs_routing *routing, size_t rows) {
    return routing->experts + rows * routing->chosen / GROUP;
}

size_t fs_experts_workspace(const struct fs_routing *routing, size_t max_rows) {
    return most_groups(routing, max_rows) * sizeof(struct group) + routing->experts * sizeof(size_t) +
           max_rows * routing->chosen * sizeof(struct pick);
}

static struct workspace workspace_of(const struct fs_args *args) {
    const struct fs_routing *routing = args->more;
    struct group *groups = (void *)args->in[3].data;
    size_t *ends = (void *)(groups + most_groups(routing, args->rows));
    return (struct workspace){groups, ends, (void *)(ends + routing->experts)};
}

static size_t input_bytes(const struct fs_args *args) {
    const struct fs_format *f = &fs_formats[args->format];
    return args->weights.columns / f->block * fs_activation_block_bytes(f);
}

static size_t gathered_stride(const struct fs_args *args) {
    return fs_round_up(input_bytes(args), FS_LINE) | FS_LINE;
}

size_t fs_experts_scratch(const struct fs_args *args) {
    return FS_MATMUL_SCRATCH + GROUP * (LANDING + gathered_stride(args));
}

static size_t expert_rows(const struct fs_args *args) {
    return args->weights.rows / ((const struct fs_routing *)args->more)->experts;
}

static size_t expert_of(const struct fs_args *args, size_t row, size_t slot) {
    return (size_t)((const fs_i32 *)fs_row(args->in[1], row))[slot];
}

fatsimd_status fs_schedule_experts(struct fs_work *work) {
    const struct fs_args *args = &work->args;
    const struct fs_routing *routing = args->more;
    const struct workspace w = workspace_of(args);
    memset(w.ends, 0, routing->experts * sizeof *w.ends);
    for (size_t row = 0; row < args->rows; row++)
        for (size_t slot = 0; slot < routing->chosen; slot++) {
            const size_t expert = expert_of(args, row, slot);
            FS_REQUIRE(expert < routing->experts, "row %zu has the expert %td, but there are only %zu", row,
                       (ptrdiff_t)expert, routing->experts);
            w.ends[expert]++;
        }
    size_t groups = 0, picks = 0;
    for (size_t expert = 0; expert < routing->experts; expert++) {
        const size_t count = w.ends[expert];
        for (size_t done = 0; done < count; done += w.groups[groups++].picks)
            w.groups[groups] = (struct group){expert, fs_min(GROUP, count - done), w.picks + picks + done};
        w.ends[expert] = picks;
        picks += count;
    }
    for (uint32_t row = 0; row < args->rows; row++)
        for (uint32_t slot = 0; slot < routing->chosen; slot++)
            w.picks[w.ends[expert_of(args, row, slot)]++] = (struct pick){row, slot};

    work->items = groups * (expert_rows(args) / FS_PANEL_PAIR);
    work->item_ns = args->weights.panel_bytes / 8 + (picks / groups - 1) * args->weights.columns / 2;
    work->grain = FS_MATMUL_STREAMS / 2;
    return FATSIMD_OK;
}

void fs_count_picks(const struct fs_args *args, uint64_t *counts) {
    const size_t *ends = workspace_of(args).ends;
    for (size_t expert = 0; expert < ((const struct fs_routing *)args->more)->experts; expert++)
        counts[expert] += ends[expert] - (expert ? ends[expert - 1] : 0);
}

static uint8_t *input_of(const struct fs_args *args, struct pick pick) {
    const bool shared = args->width == args->weights.columns;
    return (uint8_t *)fs_row(args->in[0], pick.row) + (shared ? 0 : pick.slot * input_bytes(args));
}

static uint8_t *output_of(const struct fs_args *args, struct pick pick, size_t row) {
    return (uint8_t *)fs_row(args->out, pick.row) + (pick.slot * expert_rows(args) + row) * sizeof(float);
}

/* Multiplies by `rows` rows of the group's expert, from `row` on. */
static void multiply(fs_kernel_function *matmul, const struct fs_args *args, const struct group *group,
                     size_t row, size_t rows, struct fs_view x, struct fs_view y, void *scratch) {
    struct fs_args part = *args;
    part.weights.panels = fs_panel_of(&args->weights, group->expert * expert_rows(args) + row);
    part.weights.rows = rows;
    part.rows = group->picks;
    part.tile = GROUP;
    part.in[0] = x;
    part.out = y;
    matmul(&part, 0, fs_matmul_items_across(&part), scratch);
}

static void run_group(fs_kernel_function *matmul, const struct fs_args *args, const struct group *group,
                      size_t row, size_t end, uint8_t *scratch) {
    if (group->picks == 1) {
        multiply(matmul, args, group, row, end - row, (struct fs_view){input_of(args, *group->first), 0},
                 (struct fs_view){output_of(args, *group->first, row), 0}, scratch);
        return;
    }
    const struct fs_view y = {scratch + FS_MATMUL_SCRATCH, LANDING};
    const struct fs_view x = {fs_row(y, GROUP), gathered_stride(args)};
    for (size_t i = 0; i < group->picks; i++)
        memcpy(fs_row(x, i), input_of(args, group->first[i]), input_bytes(args));
    for (; row < end; row += OUTPUTS) {
        const size_t rows = fs_min(OUTPUTS, end - row);
        multiply(matmul, args, group, row, rows, x, y, scratch);
        for (size_t i = 0; i < group->picks; i++)
            memcpy(output_of(args, group->first[i], row), fs_row(y, i), rows * sizeof(float));
    }
}

void fs_run_experts(fs_kernel_function *matmul, FS_KERNEL_PARAMETERS) {
    const size_t across = expert_rows(args) / FS_PANEL_PAIR;
    for (size_t items; first < last; first += items) {
        const size_t pair = first % across;
        items = fs_min(last - first, across - pair);
        run_group(matmul, args, &workspace_of(args).groups[first / across], pair * FS_PANEL_PAIR,
                  (pair + items) * FS_PANEL_PAIR, scratch);
    }
}
