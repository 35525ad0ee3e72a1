/* Checks the public operations and turns them into steps. Whatever passes here, and the checks of
 * schedule.c, is safe for a kernel. */
#include "runtime/lower.h"

#include "kernels/llm/attention/attention.h"
#include "kernels/llm/sampling/sample.h"
#include "kernels/llm/matmul/matmul.h"
#include "runtime/cache.h"
#include "runtime/experts.h"

#define UNUSED FS_UNUSED
enum {
    WORD = 4,
    ACTIVATIONS_TAG = 0,
    DEFAULT_TILE = 96,
    DEFAULT_PREFETCH = 512,
    SUPER_BLOCK_PREFETCH = 1536
};

/* The bytes that an operation takes of each operand's rows. */
struct signature {
    size_t out, in[FS_INPUTS];
    unsigned in_place; /* a bit for each input that `out` may equal */
};

static fatsimd_status make_port(const fatsimd_plan *plan, fatsimd_operand operand, size_t bytes,
                                const char *name, struct fs_port *port) {
    if (bytes == UNUSED) {
        FS_REQUIRE(!operand.buffer, "it has no operand %s", name);
        return FATSIMD_OK;
    }
    FS_REQUIRE(operand.buffer && operand.buffer < plan->buffer_count &&
                   plan->buffers[operand.buffer].kind <= FS_CONSTANT,
               "%s is not a buffer of this plan", name);
    size_t row_bytes = plan->buffers[operand.buffer].row_bytes;
    FS_REQUIRE(fs_add(operand.offset, bytes) <= row_bytes,
               "%s needs %zu bytes from byte %zu, but its buffer's rows have %zu", name, bytes,
               operand.offset, row_bytes);
    *port = (struct fs_port){operand.buffer, operand.offset, bytes};
    return FATSIMD_OK;
}

static bool overlap(struct fs_port a, struct fs_port b) {
    return a.buffer == b.buffer && a.offset < b.offset + b.bytes && b.offset < a.offset + a.bytes;
}

static bool same_port(struct fs_port a, struct fs_port b) {
    return a.buffer == b.buffer && a.offset == b.offset && a.bytes == b.bytes;
}

static fatsimd_status connect(const fatsimd_plan *plan, const fatsimd_op *op, struct signature signature,
                              struct fs_step *step) {
    static const char *const names[] = {"in[0]", "in[1]", "in[2]", "in[3]"};
    FS_TRY(make_port(plan, op->out, signature.out, "out", &step->out));
    FS_REQUIRE(!op->out.buffer || plan->buffers[op->out.buffer].kind != FS_CONSTANT, "out is a constant");
    FS_TRY(
        make_port(plan, (fatsimd_operand){op->count, 0}, op->count ? WORD : UNUSED, "count", &step->count));
    FS_REQUIRE(!overlap(step->out, step->count), "out overlaps count");
    for (int i = 0; i < FS_INPUTS; i++) {
        FS_TRY(make_port(plan, op->in[i], signature.in[i], names[i], &step->in[i]));
        FS_REQUIRE(!overlap(step->out, step->in[i]) ||
                       (signature.in_place >> i & 1 && same_port(step->out, step->in[i])),
                   "out overlaps %s", names[i]);
    }
    return FATSIMD_OK;
}

static fatsimd_status add(fatsimd_plan *plan, const fatsimd_op *op, struct signature signature,
                          struct fs_step *step) {
    FS_TRY(connect(plan, op, signature, step));
    return fs_plan_add_step(plan, step);
}

fatsimd_status fs_connect(const fatsimd_plan *plan, const fatsimd_op *op, size_t out,
                          const size_t in[FS_INPUTS], struct fs_step *step) {
    return connect(plan, op, (struct signature){out, {in[0], in[1], in[2], in[3]}, 0}, step);
}

fatsimd_status fs_attach(fatsimd_plan *plan, const void *more, size_t bytes, struct fs_step *step) {
    fatsimd_buffer copy;
    FS_TRY(fatsimd_plan_constant(plan, more, bytes, &copy));
    step->args.more = plan->buffers[copy].constant;
    return FATSIMD_OK;
}

/* ---- Values that lowering derives ---- */

static fatsimd_status shared_buffer(fatsimd_plan *plan, struct fs_buffer wanted, struct fs_port *port) {
    *port = (struct fs_port){0, 0, wanted.row_bytes};
    for (fatsimd_buffer i = 1; i < plan->buffer_count; i++) {
        const struct fs_buffer *buffer = &plan->buffers[i];
        if (buffer->kind == wanted.kind && buffer->row_bytes == wanted.row_bytes &&
            buffer->tag == wanted.tag) {
            port->buffer = i;
            return FATSIMD_OK;
        }
    }
    return fs_plan_add_buffer(plan, wanted, &port->buffer);
}

static bool same_derivation(const struct fs_step *a, const struct fs_step *b) {
    const struct fs_format *f = &fs_formats[a->args.format], *g = &fs_formats[b->args.format];
    return a->operation == b->operation && same_port(a->in[0], b->in[0]) && same_port(a->in[1], b->in[1]) &&
           same_port(a->count, b->count) && a->args.value == b->args.value &&
           fs_dot_offset(f) == fs_dot_offset(g) && f->sub == g->sub;
}

/* Appends a step that fills a derived buffer, unless the buffer still holds just that: one row of
 * angles serves all layers, and one quantized input serves neighbouring products. */
static fatsimd_status derive(fatsimd_plan *plan, struct fs_step *step, size_t row_bytes, size_t tag) {
    FS_TRY(shared_buffer(plan, (struct fs_buffer){FS_DERIVED, row_bytes, NULL, tag}, &step->out));
    for (size_t i = plan->step_count; i--;) {
        const struct fs_step *earlier = &plan->steps[i];
        if (earlier->out.buffer == step->out.buffer && same_derivation(earlier, step))
            return FATSIMD_OK;
        if (earlier->out.buffer == step->out.buffer || overlap(earlier->out, step->in[0]) ||
            overlap(earlier->out, step->in[1]) || overlap(earlier->out, step->count))
            break;
    }
    return fs_plan_add_step(plan, step);
}

static struct fs_step helper_of(const struct fs_step *step, const char *operation, size_t width,
                                size_t row_ns) {
    return (struct fs_step){.operation = fs_find_operation(operation, NULL),
                            .count = step->count,
                            .args = {.width = width, .format = step->args.format},
                            .row_ns = row_ns,
                            .threads = {step->threads[0], step->threads[1]},
                            .requests = {step->requests[0], step->requests[1]}};
}

/* ---- The operations ---- */

static fatsimd_status take_matrix(const fatsimd_op *op, enum fs_step_kind kind, struct fs_step *step) {
    FS_REQUIRE(op->matrix, "it needs a matrix");
    step->kind = kind;
    step->matrix = (fatsimd_matrix *)op->matrix;
    step->args.weights = op->matrix->weights;
    step->args.format = op->matrix->format;
    step->operation =
        fs_find_operation(kind == FS_EXPERTS ? "matmul" : op->name, fs_formats[op->matrix->format].name);
    return FATSIMD_OK;
}

/* Appends a product, after a step that quantizes the `width` values of its input if the format needs that. */
static fatsimd_status add_product(fatsimd_plan *plan, const fatsimd_op *op, size_t width,
                                  struct fs_step *step) {
    const struct fs_format *f = &fs_formats[step->args.format];
    step->args.prefetch = op->prefetch ? op->prefetch : f->sub ? SUPER_BLOCK_PREFETCH : DEFAULT_PREFETCH;
    if (!fs_is_float(f)) {
        struct fs_step quantize =
            helper_of(step, f->sub ? "quantize.a256" : "quantize.a32", width, width / 3);
        quantize.in[0] = step->in[0];
        FS_TRY(derive(plan, &quantize, width / f->block * fs_activation_block_bytes(f), ACTIVATIONS_TAG));
        step->in[0] = quantize.out;
    }
    return fs_plan_add_step(plan, step);
}

static fatsimd_status lower_matmul(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    FS_TRY(take_matrix(op, FS_MATMUL, step));
    const size_t rows = step->args.weights.rows, columns = step->args.weights.columns;
    FS_TRY(connect(plan, op, (struct signature){WORD * rows, {WORD * columns, UNUSED, UNUSED, UNUSED}, 0},
                   step));
    step->args.tile = fs_min(op->tile ? op->tile : DEFAULT_TILE, FS_MAX_DIMENSION);
    step->scratch_bytes = FS_MATMUL_SCRATCH;
    return add_product(plan, op, columns, step);
}

static fatsimd_status connect_routed(fatsimd_plan *plan, const fatsimd_op *op, size_t experts,
                                     struct signature signature, struct fs_step *step) {
    FS_REQUIRE(op->chosen >= 1 && op->chosen <= experts && experts <= FS_MAX_DIMENSION,
               "it cannot choose %zu of %zu experts", op->chosen, experts);
    FS_TRY(connect(plan, op, signature, step));
    step->row_ns *= op->chosen;
    const struct fs_routing routing = {experts, op->chosen};
    return fs_attach(plan, &routing, sizeof routing, step);
}

static fatsimd_status lower_route(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    const struct signature signature = {2 * WORD * op->chosen, {WORD * op->width, UNUSED, UNUSED, UNUSED}, 0};
    FS_TRY(connect_routed(plan, op, op->width, signature, step));
    step->scratch_bytes = WORD * op->width;
    return fs_plan_add_step(plan, step);
}

static fatsimd_status lower_experts(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    FS_TRY(take_matrix(op, FS_EXPERTS, step));
    const size_t rows = step->args.weights.rows, columns = step->args.weights.columns;
    const size_t each = rows / fs_max(op->experts, 1);
    FS_REQUIRE(each * op->experts == rows && each % FS_PANEL_PAIR == 0,
               "%zu rows are not %zu experts, each with a multiple of %d rows", rows, op->experts,
               (int)FS_PANEL_PAIR);
    FS_REQUIRE(op->width == columns || op->width == fs_mul(op->chosen, columns),
               "width is %zu; it must be the matrix's %zu columns, once or for each chosen expert", op->width,
               columns);
    const struct signature signature = {
        WORD * op->chosen * each, {WORD * op->width, WORD * op->chosen, UNUSED, UNUSED}, 0};
    FS_TRY(connect_routed(plan, op, op->experts, signature, step));
    const size_t workspace = fs_experts_workspace(step->args.more, plan->max_rows);
    FS_TRY(shared_buffer(plan, (struct fs_buffer){FS_WORKSPACE, workspace, NULL, 0}, &step->in[3]));
    step->scratch_bytes = fs_experts_scratch(&step->args);
    return add_product(plan, op, op->width, step);
}

static fatsimd_status lower_combine(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    const size_t bytes = WORD * op->width;
    const struct signature signature = {bytes, {op->chosen * bytes, WORD * op->chosen, UNUSED, UNUSED}, 0};
    FS_TRY(connect_routed(plan, op, op->chosen, signature, step));
    return fs_plan_add_step(plan, step);
}

static fatsimd_status lower_embed(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    FS_TRY(take_matrix(op, FS_EMBED, step));
    step->row_ns = 2 * step->args.weights.columns;
    return add(plan, op,
               (struct signature){WORD * step->args.weights.columns, {WORD, UNUSED, UNUSED, UNUSED}, 0},
               step);
}

static fatsimd_status lower_conversion(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    FS_TRY(fs_check_columns(op->format, op->width, &step->args.format));
    size_t stored = fs_row_bytes(&fs_formats[step->args.format], op->width), floats = WORD * op->width;
    bool narrowing = !strcmp(op->name, "quantize");
    if (narrowing && fs_is_searched(&fs_formats[step->args.format]))
        step->row_ns = 30 * op->width;
    if (narrowing)
        FS_TRY(fs_find_quantizer(step->args.format, &step->operation));
    else
        step->operation = fs_find_operation(op->name, op->format);
    return add(plan, op,
               (struct signature){
                   narrowing ? stored : floats, {narrowing ? floats : stored, UNUSED, UNUSED, UNUSED}, 0},
               step);
}

static fatsimd_status lower_gather(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    step->kind = FS_GATHER;
    return add(plan, op, (struct signature){WORD * op->width, {WORD * op->width, WORD, UNUSED, UNUSED}, 0},
               step);
}

static fatsimd_status lower_two_rows(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    size_t bytes = WORD * op->width;
    return add(plan, op, (struct signature){bytes, {bytes, bytes, UNUSED, UNUSED}, 3}, step);
}

static fatsimd_status lower_one_row(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    size_t bytes = WORD * op->width;
    return add(plan, op, (struct signature){bytes, {bytes, UNUSED, UNUSED, UNUSED}, 1}, step);
}

static fatsimd_status lower_soft_cap(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    FS_REQUIRE(op->value > 0, "value, the cap, must be positive");
    return lower_one_row(plan, op, step);
}

static fatsimd_status lower_layernorm(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    size_t bytes = WORD * op->width;
    return add(plan, op, (struct signature){bytes, {bytes, bytes, bytes, UNUSED}, 1}, step);
}

static fatsimd_status lower_rmsnorm_heads(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    size_t bytes = WORD * op->heads * op->head_size;
    step->row_ns = bytes / 12;
    return add(plan, op, (struct signature){bytes, {bytes, bytes, UNUSED, UNUSED}, 1}, step);
}

static fatsimd_status lower_softmax(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    size_t bytes = WORD * op->width;
    return add(plan, op,
               (struct signature){bytes, {bytes, op->in[1].buffer ? WORD : UNUSED, UNUSED, UNUSED}, 1}, step);
}

static fatsimd_status lower_reduction(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    return add(plan, op, (struct signature){WORD, {WORD * op->width, UNUSED, UNUSED, UNUSED}, 0}, step);
}

static fatsimd_status lower_sample(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    step->scratch_bytes = fs_sample_scratch(op->width);
    return add(plan, op,
               (struct signature){WORD, {WORD * op->width, sizeof(fatsimd_sampling), UNUSED, UNUSED}, 0},
               step);
}

static fatsimd_status lower_rope(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    FS_REQUIRE(op->width % 2 == 0 && op->width <= op->head_size,
               "it rotates %zu values of a head of %zu; that must be even and no more than the head",
               op->width, op->head_size);
    size_t bytes = WORD * op->heads * op->head_size;
    FS_TRY(
        connect(plan, op, (struct signature){bytes, {bytes, WORD, WORD * op->width / 2, UNUSED}, 1}, step));
    struct fs_step angles = helper_of(step, "angles", op->width, 10 * op->width);
    angles.args.value = op->value != 0 ? op->value : 1;
    angles.in[0] = step->in[1];
    angles.in[1] = step->in[2];
    FS_TRY(derive(plan, &angles, WORD * op->width, op->in[2].buffer));
    step->in[1] = angles.out;
    step->in[2] = (struct fs_port){0};
    step->row_ns = bytes / 16;
    return fs_plan_add_step(plan, step);
}

static fatsimd_status take_layer(const fatsimd_op *op, enum fs_step_kind kind, struct fs_step *step) {
    FS_TRY(fs_check_cache_layer(op->format, op->kv_heads, op->head_size, &step->args.format));
    step->kind = kind;
    step->layer = op->layer;
    step->operation = fs_find_operation(op->name, op->format);
    return FATSIMD_OK;
}

static fatsimd_status lower_store(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    FS_TRY(take_layer(op, FS_STORE, step));
    size_t bytes = WORD * op->kv_heads * op->head_size;
    step->row_ns = bytes / 4;
    return add(plan, op, (struct signature){UNUSED, {bytes, WORD, WORD, bytes}, 0}, step);
}

static fatsimd_status lower_attention(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step) {
    FS_TRY(take_layer(op, FS_ATTENTION, step));
    FS_REQUIRE(op->heads && op->heads <= 1 << 16 && op->heads % op->kv_heads == 0,
               "%zu heads cannot be grouped over %zu KV heads", op->heads, op->kv_heads);
    size_t bytes = WORD * op->heads * op->head_size;
    FS_TRY(connect(plan, op, (struct signature){bytes, {bytes, WORD, WORD, UNUSED}, 0}, step));
    FS_REQUIRE(op->cap >= 0, "cap must be positive, or 0 for none");
    const struct fs_scoring scoring = {op->cap};
    FS_TRY(fs_attach(plan, &scoring, sizeof scoring, step));
    size_t partials = FS_MOST_SPLITS * op->heads * fs_partial_bytes(op->head_size);
    FS_TRY(shared_buffer(plan, (struct fs_buffer){FS_WORKSPACE, partials, NULL, 0}, &step->in[3]));
    step->scratch_bytes = fs_attention_scratch(&step->args);
    FS_TRY(fs_plan_add_step(plan, step));
    step->kind = FS_JOIN;
    step->operation = fs_find_operation("join", NULL);
    return fs_plan_add_step(plan, step);
}

static const struct {
    const char *name;
    fs_lowering *lower;
    size_t ns_per_16; /* values of `width` */
} operations[] = {
    {"matmul", lower_matmul, 0},
    {"embed", lower_embed, 0},
    {"quantize", lower_conversion, 64},
    {"dequantize", lower_conversion, 4},
    {"gather", lower_gather, 2},
    {"add", lower_two_rows, 3},
    {"rmsnorm", lower_two_rows, 4},
    {"silu_gate", lower_two_rows, 8},
    {"gelu_gate", lower_two_rows, 8},
    {"softmax", lower_softmax, 8},
    {"logsumexp", lower_reduction, 8},
    {"argmax", lower_reduction, 2},
    {"sample", lower_sample, 32},
    {"rope_pairs", lower_rope, 0},
    {"rope_halves", lower_rope, 0},
    {"store", lower_store, 0},
    {"attention", lower_attention, 0},
    {"exact_sum", fs_lower_reduction, 0},
    {"exact_dot", fs_lower_reduction, 0},
    {"exact_norm", fs_lower_reduction, 0},
    {"kahan_sum", fs_lower_reduction, 0},
    {"kahan_dot", fs_lower_reduction, 0},
    {"exact_gemv", fs_lower_gemv, 0},
    {"rmsnorm_heads", lower_rmsnorm_heads, 0},
    {"layernorm", lower_layernorm, 6},
    {"gelu", lower_one_row, 8},
    {"scale", lower_one_row, 2},
    {"soft_cap", lower_soft_cap, 8},
    {"route", lower_route, 4},
    {"experts", lower_experts, 0},
    {"combine", lower_combine, 2},
    {"exact_stencil", fs_lower_stencil, 0},
    {"exact_convolve", fs_lower_convolve, 0},
    {"exact_spmm", fs_lower_spmm, 0},
    {"wide_fft", fs_lower_fft, 0},
    {"lu_factor", fs_lower_lu_factor, 0},
    {"lu_solve", fs_lower_lu_solve, 0},
};

fatsimd_status fs_lower(fatsimd_plan *plan, const fatsimd_op *op) {
    size_t i = 0;
    while (i < FS_COUNT(operations) && strcmp(op->name, operations[i].name))
        i++;
    if (i == FS_COUNT(operations))
        return FS_FAIL(FATSIMD_UNSUPPORTED, "there is no such operation; fatsimd.h lists them");
    FS_REQUIRE(fs_max(fs_max(op->width, op->heads), op->head_size) <= FS_MAX_DIMENSION,
               "width, heads or head_size is over the limit of %zu", FS_MAX_DIMENSION);
    FS_REQUIRE(op->threads >= 0 && op->vector_threads >= 0, "a thread count is negative");
    const int threads = op->threads ? op->threads : FS_MAX_THREADS;
    struct fs_step step = {.operation = fs_find_operation(op->name, NULL),
                           .args = {.width = op->width,
                                    .value = op->value,
                                    .heads = op->heads,
                                    .kv_heads = op->kv_heads,
                                    .head_size = op->head_size,
                                    .window = op->window},
                           .row_ns = op->width * operations[i].ns_per_16 / 16,
                           .threads = {op->vector_threads ? op->vector_threads : threads, threads},
                           .requests = {FS_ISA_NONE, FS_ISA_NONE}};
    if (op->vector_isa)
        FS_TRY(fs_find_isa(op->vector_isa, "vector_isa", &step.requests[FS_VECTOR]));
    if (op->tile_isa)
        FS_TRY(fs_find_isa(op->tile_isa, "tile_isa", &step.requests[FS_TILE]));
    return operations[i].lower(plan, op, &step);
}
