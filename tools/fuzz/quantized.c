/* Takes any bytes as weights and activations. Every instruction set must give scalar's bits. */
#include "harness.h"
#include "runtime/registry.h"

struct problem {
    fatsimd_op op;
    size_t batch, in_bytes, out_bytes;
    const uint8_t *in;
};

static uint8_t *solve(struct problem p, enum fs_isa isa) {
    fatsimd_plan *plan;
    fatsimd_run *run;
    uint8_t *out = repeated((struct input){0}, p.batch * p.out_bytes);
    p.op.size = sizeof p.op;
    p.op.vector_isa = p.op.tile_isa = fs_isa_name(isa);
    EXPECT(!fatsimd_plan_create(p.batch, &plan) &&
           !fatsimd_plan_external(plan, p.in_bytes, &p.op.in[0].buffer) &&
           !fatsimd_plan_external(plan, p.out_bytes, &p.op.out.buffer) && !fatsimd_plan_add(plan, &p.op));
    EXPECT(!fatsimd_run_create(plan, 1, &run) &&
           !fatsimd_run_bind(run, p.op.in[0].buffer, (void *)p.in, p.batch * p.in_bytes, p.in_bytes) &&
           !fatsimd_run_bind(run, p.op.out.buffer, out, p.batch * p.out_bytes, p.out_bytes) &&
           !fatsimd_run_execute(run, p.batch, 0));
    fatsimd_run_destroy(run);
    fatsimd_plan_destroy(plan);
    return out;
}

/* Returns scalar's result. */
static uint8_t *compare(struct problem p, bool floats) {
    const size_t bytes = p.batch * p.out_bytes;
    uint8_t *expected = solve(p, FS_ISA_scalar);
    for (enum fs_isa isa = FS_ISA_scalar + 1; isa < FS_ISA_COUNT; isa++)
        if (!fs_isa_rejection(isa)) {
            uint8_t *found = solve(p, isa);
            EXPECT(floats ? same_floats(found, expected, bytes) : !memcmp(found, expected, bytes));
            free(found);
        }
    return expected;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct input input = {data, size};
    const struct fs_format *f = &TAKE_ONE_OF(&input, fs_formats);
    const size_t rows = 1 + take(&input, 70), batch = 1 + take(&input, 8), tile = take(&input, 8);
    const size_t columns = f->block * take(&input, f->sub ? 3 : fs_is_float(f) ? 70 : 5);
    const size_t stored = fs_row_bytes(f, columns), half = input.size / 2;
    uint8_t *weights = repeated((struct input){input.data, half}, rows * stored);
    uint8_t *x = repeated((struct input){input.data + half, input.size - half}, batch * 4 * columns);
    fatsimd_matrix *matrix;
    EXPECT(!fatsimd_matrix_create(f->name, rows, columns, &matrix) &&
           !fatsimd_matrix_fill(matrix, 0, rows, f->name, weights, rows * stored, stored, 1));

    fatsimd_op op = {.name = "matmul", .matrix = matrix, .format = f->name, .width = columns, .tile = tile};
    free(compare((struct problem){op, batch, 4 * columns, 4 * rows, x}, true));

    /* One reads the stored rows and the other the packed ones, so together they check packing. */
    int32_t last = (int32_t)rows - 1;
    op.name = "dequantize";
    uint8_t *expanded =
        compare((struct problem){op, 1, stored, 4 * columns, weights + (rows - 1) * stored}, true);
    op.name = "embed";
    uint8_t *looked_up = compare((struct problem){op, 1, 4, 4 * columns, (uint8_t *)&last}, true);
    EXPECT(same_floats(expanded, looked_up, 4 * columns));

    op.name = "quantize";
    if (!fs_is_float(f) && fs_find_kernel(op.name, f->name))
        free(compare((struct problem){op, batch, 4 * columns, stored, x}, false));
    fatsimd_matrix_destroy(matrix);
    free(weights);
    free(x);
    free(expanded);
    free(looked_up);
    return 0;
}
