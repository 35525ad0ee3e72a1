/* What can only be known of a step when it is about to run. */
#include "base/status.h"
#include "kernels/llm/attention/attention.h"
#include "kernels/llm/matmul/matmul.h"
#include "runtime/experts.h"

enum { GRAIN_NS = 2000 }; /* long enough to hide a claim */

static fatsimd_status resolve(const fatsimd_run *run, struct fs_port port, size_t rows,
                              struct fs_view *view) {
    const struct fs_binding *binding = &run->bindings[port.buffer];
    FS_REQUIRE(binding->bound, "buffer %u is not bound", (unsigned)port.buffer);
    FS_REQUIRE(rows <= binding->rows, "buffer %u is too short: it holds %zu rows, and %zu are needed",
               (unsigned)port.buffer, binding->rows, rows);
    *view = (struct fs_view){port.buffer ? binding->view.data + port.offset : NULL, binding->view.stride};
    return FATSIMD_OK;
}

struct extent {
    uintptr_t start;
    size_t rows, stride, bytes;
};

static uintptr_t end_of(struct extent a) { return a.start + (a.rows - 1) * a.stride + a.bytes; }

/* Rows may interleave, as two ranges of one array's columns do. */
static bool intersect(struct extent a, struct extent b) {
    if (!a.bytes || !b.bytes || end_of(a) <= b.start || end_of(b) <= a.start)
        return false;
    for (size_t row = 0; row < a.rows; row++) {
        uintptr_t start = a.start + row * a.stride;
        size_t first_ending_later =
            start < b.start + b.bytes ? 0 : (start - b.start - b.bytes) / b.stride + 1;
        if (first_ending_later < b.rows && b.start + first_ending_later * b.stride < start + a.bytes)
            return true;
    }
    return false;
}

/* Lowering cannot know that two external buffers are the same memory. A kernel would then overwrite
 * indices after they were checked, or inputs that another thread has yet to read. */
static fatsimd_status check_apart(const fatsimd_run *run, struct fs_port out, size_t out_rows,
                                  struct fs_port in, size_t in_rows) {
    const struct fs_buffer *buffers = run->plan->buffers;
    if (buffers[out.buffer].kind != FS_EXTERNAL || buffers[in.buffer].kind != FS_EXTERNAL ||
        out.buffer == in.buffer)
        return FATSIMD_OK;
    struct fs_view a = run->bindings[out.buffer].view, b = run->bindings[in.buffer].view;
    FS_REQUIRE(!intersect((struct extent){(uintptr_t)a.data + out.offset, out_rows, a.stride, out.bytes},
                          (struct extent){(uintptr_t)b.data + in.offset, in_rows, b.stride, in.bytes}),
               "the output, buffer %u, is bound to memory that overlaps buffer %u", (unsigned)out.buffer,
               (unsigned)in.buffer);
    return FATSIMD_OK;
}

static fatsimd_status check_indices(struct fs_view indices, size_t rows, size_t limit, const char *what) {
    for (size_t row = 0; row < rows; row++)
        FS_REQUIRE(fs_index(indices, row) < limit, "row %zu has the %s %td, but there are only %zu", row,
                   what, (ptrdiff_t)fs_index(indices, row), limit);
    return FATSIMD_OK;
}

static void schedule_matmul(struct fs_work *work) {
    struct fs_args *args = &work->args;
    const struct fs_format *f = &fs_formats[args->format];
    if (args->rows == 1) {
        work->items = fs_matmul_items_across(args);
        work->item_ns = args->weights.panel_bytes / 16;
        work->grain = FS_MATMUL_STREAMS;
        return;
    }
    args->tile = fs_round_up(fs_even_part(args->rows, args->tile), FS_MATMUL_TILE_STEP);
    work->items = fs_matmul_items_across(args) * fs_ceil_div(args->rows, args->tile);
    work->item_ns = args->weights.panel_bytes / 8 +
                    fs_min(args->rows, args->tile) * args->weights.columns / (fs_is_float(f) ? 1 : 2);
    work->grain = 2;
}

/* Checks positions and sequences, and gives the most positions that any row reaches. */
static fatsimd_status take_cache(const fatsimd_run *run, const struct fs_step *step, struct fs_args *args,
                                 size_t *reach) {
    const fatsimd_cache *cache = run->cache;
    FS_REQUIRE(cache, "no KV cache is bound");
    FS_TRY(check_indices(args->in[2], args->rows, cache->sequences, "sequence"));
    *reach = 0;
    for (size_t row = 0; row < args->rows; row++) {
        size_t position = fs_index(args->in[1], row), sequence = fs_index(args->in[2], row);
        FS_REQUIRE(position < cache->lengths[sequence],
                   "row %zu has position %td, but sequence %zu has %zu; see fatsimd_cache_resize", row,
                   (ptrdiff_t)position, sequence, cache->lengths[sequence]);
        FS_REQUIRE(step->kind != FS_STORE || !fs_cache_is_shared(cache, sequence, position),
                   "row %zu would overwrite position %zu, which sequence %zu shares with a fork", row,
                   position, sequence);
        *reach = fs_max(*reach, position + 1);
    }
    args->pages =
        (struct fs_pages){cache->table, cache->pages_per_sequence, cache->layers[step->layer].offset};
    return FATSIMD_OK;
}

/* A few rows have too few heads to keep the threads busy, so their chunks become the items. */
static void schedule_attention(const struct fs_step *step, size_t reach, struct fs_work *work) {
    struct fs_args *args = &work->args;
    size_t chunks = fs_ceil_div(reach, FS_PAGE), seen = args->window ? fs_min(reach, args->window) : reach;
    size_t position_ns_16 = args->head_size * (args->heads / args->kv_heads + 2);
    args->split = args->rows <= 2 && chunks > 1 && args->rows * chunks <= FS_MOST_SPLITS ? chunks : 0;
    args->tile = fs_min(fs_ceil_div(args->rows, 4), FS_ATTENTION_TILE);
    if (step->kind == FS_JOIN) {
        work->items = args->split ? args->rows : 0;
        work->item_ns = chunks * args->heads * args->head_size / 4;
    } else if (args->split) {
        work->items = args->rows * chunks * args->kv_heads;
        work->item_ns = FS_PAGE * position_ns_16 / 16;
    } else {
        work->items = fs_ceil_div(args->rows, args->tile) * args->kv_heads;
        work->item_ns = args->tile * (seen + 32) * position_ns_16 / 16;
    }
}

fatsimd_status fs_schedule(const fatsimd_run *run, const struct fs_step *step, struct fs_work *work) {
    struct fs_args *args = &work->args;
    *work = (struct fs_work){.args = step->args, .item_ns = step->row_ns};
    args->rows = run->rows;
    if (step->count.buffer && run->rows) {
        struct fs_view count;
        FS_TRY(resolve(run, step->count, 1, &count));
        args->rows = fs_index(count, 0);
        FS_REQUIRE(args->rows <= run->plan->max_rows, "the count is %td, but the plan takes at most %zu rows",
                   (ptrdiff_t)args->rows, run->plan->max_rows);
    }
    if (!(work->items = args->rows))
        return FATSIMD_OK;
    FS_TRY(resolve(run, step->out, args->rows, &args->out));
    FS_TRY(check_apart(run, step->out, args->rows, step->count, 1));
    for (int i = 0; i < FS_INPUTS; i++) {
        size_t rows = step->kind == FS_GATHER && i == 0 ? run->rows : args->rows;
        FS_TRY(resolve(run, step->in[i], rows, &args->in[i]));
        FS_TRY(check_apart(run, step->out, args->rows, step->in[i], rows));
    }

    size_t reach;
    switch (step->kind) {
    case FS_ROWS:
        break;
    case FS_PARTS:
        work->items = fs_mul(args->rows, step->row_items);
        if (step->check)
            FS_TRY(step->check(args));
        break;
    case FS_MATMUL:
        schedule_matmul(work);
        break;
    case FS_EXPERTS:
        FS_TRY(fs_schedule_experts(work));
        break;
    case FS_EMBED:
        FS_TRY(check_indices(args->in[0], args->rows, args->weights.rows, "index"));
        break;
    case FS_GATHER:
        FS_TRY(check_indices(args->in[1], args->rows, run->rows, "index"));
        break;
    case FS_STORE:
        FS_TRY(take_cache(run, step, args, &reach));
        work->grain = 16; /* the positions of a key tile share cache lines */
        break;
    case FS_ATTENTION:
    case FS_JOIN:
        FS_TRY(take_cache(run, step, args, &reach));
        schedule_attention(step, reach, work);
        break;
    }
    work->item_ns += 8;
    work->grain = fs_max(work->grain, 1);
    work->grain *= fs_ceil_div(GRAIN_NS, work->grain * work->item_ns);
    return FATSIMD_OK;
}
