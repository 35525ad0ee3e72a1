/* The exact operations through the public API, and the long accumulator's carries. */
#include "kernels/exact/sums/accumulator.h"
#include "plans.h"

static void a_dot_product_is_rounded_once(void) {
    double x[1][3] = {{1e16, 1, -1e16}}, y[1][3] = {{1, 1, 0x1.0000000000001p0}}, out[1][2];
    fatsimd_plan *plan = new_plan(1);
    const fatsimd_buffer a = external(plan, sizeof x), b = external(plan, sizeof y),
                         c = external(plan, sizeof out);
    REFUSED(ADD(plan, "exact_dot", ALL(c), {ALL(a), ALL(b)}, .shape = {4}), "in[0] needs 32 bytes");
    REFUSED(ADD(plan, "kahan_dot", ALL(c), {ALL(a), ALL(b)}, .shape = {3}), "must be f32");
    FAILS(ADD(plan, "exact_dot", ALL(c), {ALL(a), ALL(b)}, .rounding = "f16"), FATSIMD_UNSUPPORTED, "f16");
    OK(ADD(plan, "exact_dot", ALL(c), {ALL(a), ALL(b)}, .shape = {3}, .rounding = "double-double"));
    fatsimd_run *run;
    OK(fatsimd_run_create(plan, 1, &run));
    BIND(run, a, x);
    BIND(run, b, y);
    BIND(run, c, out);
    OK(fatsimd_run_execute(run, 1, 0));
    CHECK(out[0][0] == 1 - 1e16 * 0x1p-52 && out[0][1] == 0);
    fatsimd_run_destroy(run);
    fatsimd_plan_destroy(plan);
}

/* What lies beyond its size is not its own. */
static void an_operation_of_the_first_header_is_taken(void) {
    fatsimd_plan *plan = new_plan(1);
    fatsimd_op op = *OP("exact_sum", ALL(scratch(plan, 8)), {ALL(scratch(plan, 0))}, .shape = {1});
    REFUSED(fatsimd_plan_add(plan, &op), "needs 8 bytes");
    op.size = offsetof(fatsimd_op, shape);
    OK(fatsimd_plan_add(plan, &op));
    fatsimd_plan_destroy(plan);
}

static void carries_keep_the_sum(void) {
    const double x = 0x1.fffffffffffffp31;
    struct fs_accumulator sum = {0};
    fs_accumulate(&sum, x);
    fs_accumulate(&sum, -0x1p-40);
    for (int doubling = 0; doubling < 62; doubling++) {
        const struct fs_accumulator copy = sum;
        fs_merge(&sum, &copy);
    }
    double parts[2];
    fs_round(&sum, FS_TO_DOUBLE_DOUBLE, parts);
    CHECK(parts[0] == x * 0x1p62 && parts[1] == -0x1p22);
}

/* Whatever the validator takes must stay within its buffers, which the sanitizers watch. */
static void any_shape_is_refused_or_safe(void) {
    enum { BYTES = 1024 };
    static const struct {
        const char *name, *format;
        int inputs;
    } operations[] = {{"exact_norm", "f32", 1}, {"kahan_dot", "f32", 2},        {"exact_gemv", NULL, 3},
                      {"exact_spmm", "i32", 4}, {"exact_stencil", "mirror", 2}, {"exact_convolve", NULL, 2},
                      {"wide_fft", NULL, 1},    {"lu_factor", NULL, 1},         {"lu_solve", NULL, 2}};
    static const size_t sizes[] = {0,       1, 1, 1, 1, 2, 2, 2, 3, 5, 33, (size_t)1 << 32, (size_t)1 << 61,
                                   SIZE_MAX};
    uint64_t random = 0;
    size_t executed[COUNT(operations)] = {0};
    for (size_t trial = 0; trial < 3000; trial++) {
        const size_t which = trial % COUNT(operations);
        fatsimd_plan *plan = new_plan(1);
        fatsimd_op op =
            *OP(operations[which].name, ALL(scratch(plan, BYTES)), .format = operations[which].format);
        for (int i = 0; i < operations[which].inputs; i++) {
            int32_t words[BYTES / 4];
            for (size_t at = 0; at < COUNT(words); at++)
                words[at] = (int32_t)(i == 2 ? at : fs_random(&random) % 9 / 8);
            op.in[i].buffer = constant(plan, words, BYTES);
        }
        for (size_t i = 0; i < COUNT(op.shape); i++)
            op.shape[i] = sizes[fs_random(&random) % COUNT(sizes)];
        if (!fatsimd_plan_add(plan, &op)) {
            fatsimd_run *run;
            OK(fatsimd_run_create(plan, 1, &run));
            const fatsimd_status status = fatsimd_run_execute(run, 1, 0);
            CHECK(!status || (status == FATSIMD_INVALID && !strcmp(op.name, "exact_spmm")));
            executed[which] += !status;
            fatsimd_run_destroy(run);
        }
        fatsimd_plan_destroy(plan);
    }
    for (size_t which = 0; which < COUNT(operations); which++)
        CHECK(executed[which] > 10 && executed[which] < 3000 / COUNT(operations));
}

int main(void) {
    a_dot_product_is_rounded_once();
    an_operation_of_the_first_header_is_taken();
    carries_keep_the_sum();
    any_shape_is_refused_or_safe();
    return 0;
}
