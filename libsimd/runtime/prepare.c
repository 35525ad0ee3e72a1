/* Prepares a step to run: what depends on the batch and on the bound buffers. */
#include "base/status.h"
#include "runtime/run.h"

enum { GRAIN_NS = 2000 }; /* the least work that a thread takes at once, so that taking it costs little */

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

fatsimd_status fs_prepare_step(const fatsimd_run *run, const struct fs_step *step, struct fs_work *work) {
    struct fs_args *args = &work->args;
    *work = (struct fs_work){.args = step->args, .item_ns = step->item_ns};
    args->rows = run->rows;
    if (step->count.buffer && run->rows) {
        struct fs_view count;
        FS_TRY(resolve(run, step->count, 1, &count));
        args->rows = fs_index(count, 0);
        FS_REQUIRE(args->rows <= run->plan->max_rows, "the count is %td, but the plan takes at most %zu rows",
                   (ptrdiff_t)args->rows, run->plan->max_rows);
    }
    if (!args->rows)
        return FATSIMD_OK;
    FS_TRY(resolve(run, step->out, args->rows, &args->out));
    FS_TRY(check_apart(run, step->out, args->rows, step->count, 1));
    for (int i = 0; i < FS_INPUTS; i++) {
        size_t rows = step->whole_batch_inputs >> i & 1 ? run->rows : args->rows;
        FS_TRY(resolve(run, step->in[i], rows, &args->in[i]));
        FS_TRY(check_apart(run, step->out, args->rows, step->in[i], rows));
    }
    work->items = fs_mul(args->rows, step->row_items);
    if (step->schedule)
        FS_TRY(step->schedule(run, step, work));
    work->item_ns += 8;
    work->grain = fs_max(work->grain, 1);
    work->grain *= fs_ceil_div(GRAIN_NS, work->grain * work->item_ns);
    return FATSIMD_OK;
}
