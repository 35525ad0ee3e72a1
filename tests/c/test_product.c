/* Exact products through the public interface, and their verifier against planted faults. */
#include "base/float_mode.h"
#include "check.h"
#include "kernels/exact/ozaki/ozaki.h"
#include "runtime/registry.h"

#include <string.h>

static const char *const substrates[] = {NULL, "int16", "int8", "fp8", "direct"};

static fatsimd_product_spec dense(const char *type, const void *a, const void *b, void *out, size_t m,
                                  size_t k, size_t n) {
    return (fatsimd_product_spec){.size = sizeof(fatsimd_product_spec),
                                  .m = m,
                                  .k = k,
                                  .n = n,
                                  .a = {a, type, 0, 8 * (ptrdiff_t)k, 8},
                                  .b = {b, type, 0, 8 * (ptrdiff_t)n, 8},
                                  .out_type = type,
                                  .out = out};
}

static fatsimd_status multiply(const fatsimd_product_spec *spec) {
    fatsimd_product *product;
    fatsimd_status status = fatsimd_product_create(spec, &product);
    if (!status)
        status = fatsimd_product_execute(product, 0);
    fatsimd_product_destroy(product);
    return status;
}

static void test_rounds_once_in_any_floating_point_mode(const char *substrate) {
    const double a[] = {1e16, 1, -1e16, 1, 0x1p-53, 0x1p-60, 0x1p-1074, 0x1p-1074, 0}, ones[] = {1, 1, 1};
    double out[3], low[3];
    fatsimd_product_spec spec = dense("float64", a, ones, out, 3, 3, 1);
    spec.substrate = substrate, spec.accuracy = "double-double", spec.low = low;
#if defined(__x86_64__)
    const fs_float_mode odd = FS_STANDARD_FLOAT_MODE | 0xe040; /* toward zero, and flushing */
#else
    const fs_float_mode odd = 0x1c00000;
#endif
    fs_float_mode_set(odd);
    const fatsimd_status status = multiply(&spec);
    const fs_float_mode after = fs_float_mode_enter();
    CHECK(status == FATSIMD_OK && (after | 0x3f) == (odd | 0x3f));
    CHECK(out[0] == 1 && out[1] == 1 + 0x1p-52 && out[2] == 0x1p-1073);
    CHECK(low[0] == 0 && low[1] == 0x1p-60 - 0x1p-53 && low[2] == 0);
}

static void test_integers_never_wrap(const char *substrate) {
    const int64_t least[] = {INT64_MIN, INT64_MIN, INT64_MIN, INT64_MIN, 3};
    uint64_t out[3];
    fatsimd_product_spec spec = dense("int64", least, least, out, 1, 5, 1);
    spec.substrate = substrate;
    CHECK(multiply(&spec) == FATSIMD_OVERFLOW);
    spec.out_type = "int192";
    CHECK(multiply(&spec) == FATSIMD_OK && out[0] == 9 && out[1] == 0 && out[2] == 1);
}

/* With the shortest deadline, each call does one step. */
static void test_resumes_and_starts_over(const char *substrate) {
    enum { M = 13, K = 530, N = 33, BATCH = 2 };
    double *a = malloc(sizeof(double) * BATCH * M * K), *b = malloc(sizeof(double) * K * N),
           *out = malloc(sizeof(double) * BATCH * M * N);
    CHECK(a && b && out);
    fatsimd_product_spec spec = dense("float64", a, b, out, M, K, N);
    spec.substrate = substrate, spec.accuracy = "fp64", spec.threads = 3;
    spec.batch = BATCH, spec.a.batch_stride = 8 * M * K;
    fatsimd_product *product;
    CHECK(fatsimd_product_create(&spec, &product) == FATSIMD_OK);
    for (int scale = 1; scale < 2000; scale *= 1001) {
        for (int i = 0; i < BATCH * M * K; i++)
            a[i] = scale * (i / K + 1);
        for (int i = 0; i < K * N; i++)
            b[i] = i % N - 7;
        int calls = 1;
        fatsimd_status status;
        while ((status = fatsimd_product_execute(product, 1e-9)) == FATSIMD_DEADLINE)
            calls++;
        CHECK(status == FATSIMD_OK && calls > 1);
        for (int i = 0; i < BATCH * M * N; i++)
            CHECK(out[i] == (double)K * scale * (i / N + 1) * (i % N - 7));
    }
    char json[4096];
    CHECK(fatsimd_product_report(product, json, sizeof json, NULL) == FATSIMD_OK);
    CHECK(strstr(json, "ozaki_scan") && strstr(json, substrate ? substrate : "substrate"));
    fatsimd_product_destroy(product);
    free(a), free(b), free(out);
}

#define REFUSED(change, words)                                                                               \
    do {                                                                                                     \
        fatsimd_product_spec spec = good;                                                                    \
        change;                                                                                              \
        CHECK(multiply(&spec) == FATSIMD_INVALID && strstr(fatsimd_error(), words));                         \
    } while (0)

static void test_refusals(void) {
    double a[4] = {0}, out[4];
    const fatsimd_product_spec good = dense("float64", a, a, out, 2, 2, 2);
    CHECK(multiply(&good) == FATSIMD_OK && multiply(NULL) == FATSIMD_INVALID);
    REFUSED(spec.size = 8, "fatsimd_product_spec");
    REFUSED(spec.a.type = "f64", "one of float64, float32");
    REFUSED(spec.b.type = NULL, "the type of b");
    REFUSED(spec.b.type = "complex64", "b is complex");
    REFUSED(spec.out_type = "float32", "a is float64");
    REFUSED(spec.out_type = "int64", "a is float64");
    REFUSED(spec.accuracy = "fast", "the accuracy");
    REFUSED(spec.accuracy = "double-double", "`low` is NULL");
    REFUSED(spec.low = out, "only for");
    REFUSED(spec.substrate = "int4", "the substrate");
    REFUSED(spec.isa = "mmx", "no instruction set");
    REFUSED(spec.a.data = NULL, "the data of a");
    REFUSED(spec.out = NULL, "`out` is NULL");
    REFUSED(spec.out = a, "overlaps");
    REFUSED(spec.out_stride = 8, "apart");
    REFUSED(spec.k = SIZE_MAX, "exceed");
    REFUSED(spec.threads = -1, "thread count");
}

static void test_empty_shapes(void) {
    double out[2] = {1, 1};
    fatsimd_product_spec spec = dense("float64", NULL, NULL, out, 1, 0, 2);
    CHECK(multiply(&spec) == FATSIMD_OK && out[0] == 0 && out[1] == 0);
    spec = dense("float64", NULL, NULL, NULL, 0, 3, 0);
    spec.substrate = "int16";
    CHECK(multiply(&spec) == FATSIMD_OK);
}

static fs_kernel_function *sound;

static void one_sum_off(FS_KERNEL_PARAMETERS) {
    sound(args, first, last, scratch);
    if (!first)
        ++*(int16_t *)((const struct fs_ozaki *)args->more)->sums.data;
}

static void leaves_all_pending(FS_KERNEL_PARAMETERS) {
    const struct fs_ozaki *z = args->more;
    sound(args, first, last, scratch);
    for (size_t row = first; row < last; row++)
        z->pending[row * fs_ozaki_spans(z)] = UINT32_MAX;
}

static void test_the_verifier_sees(const char *name, fs_kernel_function *faulty, const char *words) {
    char kernel[FS_NAME_BYTES];
    snprintf(kernel, sizeof kernel, "%s.scalar", name);
    fs_kernel_function **variant = &fs_find_kernel(name, NULL)->variants[FS_ISA_scalar];
    sound = *variant, *variant = faulty;
    CHECK(fatsimd_verify(kernel, 0, 1, NULL) == FATSIMD_MISMATCH && strstr(fatsimd_error(), words));
    *variant = sound;
    CHECK(fatsimd_verify(kernel, 0, 1, NULL) == FATSIMD_OK);
}

int main(void) {
    for (size_t i = 0; i < sizeof substrates / sizeof *substrates; i++) {
        test_rounds_once_in_any_floating_point_mode(substrates[i]);
        test_integers_never_wrap(substrates[i]);
        test_resumes_and_starts_over(substrates[i]);
    }
    test_refusals();
    test_empty_shapes();
    test_the_verifier_sees("ozaki_products.int16", one_sum_off, "row 0, byte");
    test_the_verifier_sees("ozaki_rebuild", leaves_all_pending, "too many");
    return 0;
}
