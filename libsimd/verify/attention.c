/* The recipe for attention: a "store" of whole pages, in which every position that no query may see is
 * NaN, and then the queries. */
#include "kernels/llm/attention/attention.h"

#include "verify/case.h"

/* The multiply-adds of a case's scores, which bound the scalar reference's time. */
enum { BUDGET = 500000 };

static void cached(struct fs_case *c, size_t row, void *to, size_t bytes) {
    const size_t sequence = row / c->context, position = row % c->context;
    const size_t begin = c->seen[sequence].begin, end = c->seen[sequence].end;
    if (position < begin || position >= end) {
        memset(to, 0xff, bytes);
        return;
    }
    /* An odd key or value spoils all that follow it, so they come late, where some queries mask them. */
    bool odd = (position + 4 >= end || c->theme.mood == FS_EXTREME) && fs_one_in(&c->random, 4);
    fs_draw_floats(&c->random, odd ? c->theme.mood : FS_TAME, to, bytes / sizeof(float));
}

static void query(struct fs_case *c, size_t row, void *to, size_t bytes) {
    const size_t size = c->call.op.head_size;
    (void)row;
    for (size_t i = 0; i < bytes / sizeof(float); i += size)
        fs_draw_floats(&c->random, c->theme.mood, (fs_f32 *)to + i, size);
}

#define INDEX_OF_ROW(name, value)                                                                            \
    static void name(struct fs_case *c, size_t row, void *to, size_t bytes) {                                \
        (void)bytes;                                                                                         \
        *(fs_i32 *)to = (int32_t)(value);                                                                    \
    }
INDEX_OF_ROW(stored_position, row % c->context)
INDEX_OF_ROW(stored_sequence, row / c->context)
INDEX_OF_ROW(query_position, c->position_of[row])
INDEX_OF_ROW(query_sequence, c->sequence_of[row])

static void draw_heads(struct fs_case *c, size_t length) {
    static const size_t usual_sizes[] = {32, 64, 128};
    fatsimd_op *op = &c->call.op;
    op->head_size =
        fs_one_in(&c->random, 3) ? FS_PICK(&c->random, usual_sizes) : fs_between(&c->random, 1, 100);
    op->head_size = fs_round_up(op->head_size, c->stored.format->block);
    const size_t group = fs_between(&c->random, 1, 8);
    const size_t row_cost = group * op->head_size * (op->window ? fs_min(op->window, length) : length);
    op->kv_heads =
        fs_between(&c->random, 1, c->call.rows * row_cost < BUDGET / 3 && op->head_size < 80 ? 3 : 1);
    op->heads = group * op->kv_heads;
    c->call.rows = fs_min(c->call.rows, fs_max(BUDGET / row_cost, 5));
}

/* Runs of consecutive positions, as prompts have, among rows that jump. The first run ends at `length`. */
static void draw_queries(struct fs_case *c, size_t length) {
    const size_t rows = c->call.rows, window = c->call.op.window;
    for (size_t row = 0; row < rows;) {
        const size_t sequence = row ? fs_between(&c->random, 0, c->sequences - 1) : 0;
        const size_t end = row ? fs_between(&c->random, 1, length) : length;
        const size_t run = fs_one_in(&c->random, 3) ? 1 : fs_between(&c->random, 1, fs_min(rows - row, end));
        const size_t begin = window && end - run >= window ? end - run + 1 - window : 0;
        c->seen[sequence].begin = c->seen[sequence].end ? fs_min(c->seen[sequence].begin, begin) : begin;
        c->seen[sequence].end = fs_max(c->seen[sequence].end, end);
        for (size_t position = end - run; position < end; position++, row++) {
            c->position_of[row] = (int32_t)position;
            c->sequence_of[row] = (int32_t)sequence;
        }
    }
}

void fs_attention_recipe(struct fs_case *c) {
    static const size_t page_ends[] = {FS_PAGE + 1, 2 * FS_PAGE, 2 * FS_PAGE + 1};
    fatsimd_op *op = &c->call.op;
    if (c->theme.length == FS_EMPTY)
        c->call.rows = 0;
    else if (c->theme.batch == FS_FEW_ROWS && c->theme.mood == FS_EXTREME)
        c->call.rows = 2; /* the most that are split by chunk */
    const size_t length = c->theme.length != FS_LONG ? fs_between(&c->random, 1, FS_PAGE + 20)
                          : fs_one_in(&c->random, 4) ? FS_PICK(&c->random, page_ends)
                                                     : fs_between(&c->random, FS_PAGE + 1, 3 * FS_PAGE);
    op->format = c->stored.format->name;
    op->layer = fs_between(&c->random, 0, 1);
    op->window = c->number % 3 == 1 ? fs_between(&c->random, 1, length) : 0;
    op->value = __builtin_fabsf(fs_draw_float(&c->random, -4, -2));
    op->cap =
        c->stored.id == FS_f32 && c->number % 4 < 2 ? 2.5f : 0; /* capping is the same code in all formats */
    draw_heads(c, length);
    c->sequences = fs_between(&c->random, 1, c->call.rows > 1 ? FS_CASE_SEQUENCES : 1);
    c->context = fs_round_up(length, FS_PAGE);
    draw_queries(c, length);

    const size_t rows = c->call.rows, head_bytes = op->head_size * sizeof(float);
    c->call.in[0] = fs_input(rows, op->heads * head_bytes, query);
    c->call.in[1] = fs_input(rows, sizeof(int32_t), query_position);
    c->call.in[2] = fs_input(rows, sizeof(int32_t), query_sequence);
    c->call.out = fs_output(rows, op->heads * head_bytes);

    const size_t positions = c->sequences * c->context;
    c->store = (struct fs_call){.op = *op, .rows = positions};
    c->store.op.name = "store";
    c->store.in[0] = c->store.in[3] = fs_input(positions, op->kv_heads * head_bytes, cached);
    c->store.in[1] = fs_input(positions, sizeof(int32_t), stored_position);
    c->store.in[2] = fs_input(positions, sizeof(int32_t), stored_sequence);
}
