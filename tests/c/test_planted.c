/* fatsimd_verify catches a kernel that is only slightly wrong, says where, and refuses what it cannot test. */
#include "check.h"
#include "kernels/llm/matmul/matmul.h"
#include "runtime/registry.h"

static fs_kernel_function *reference;

/* These write out of bounds on purpose, for the verifier to find before AddressSanitizer does. */
#define PLANT(name)                                                                                          \
    __attribute__((no_sanitize_address, noinline)) static void spoil_##name(const struct fs_args *args,      \
                                                                            size_t first, size_t last);      \
    static void name(FS_KERNEL_PARAMETERS) {                                                                 \
        reference(args, first, last, scratch);                                                               \
        spoil_##name(args, first, last);                                                                     \
    }                                                                                                        \
    static void spoil_##name(const struct fs_args *args, size_t first, size_t last)

static fs_i32 *words(struct fs_view view, size_t row) { return fs_row(view, row); }

PLANT(one_ulp_in_a_tail) {
    for (size_t row = first; row < last && args->width % 8; row++)
        words(args->out, row)[args->width - 1] ^= 1;
}

PLANT(past_the_row) {
    if (last == args->rows && first < last)
        words(args->out, last - 1)[args->width] = 0;
}

PLANT(before_the_output) {
    if (first == 0 && last)
        words(args->out, 0)[-1] = 0;
}

PLANT(writes_its_input) {
    for (size_t row = first; row < last && args->width; row++)
        words(args->in[0], row)[0] ^= 1;
}

PLANT(loses_the_sign_of_zero) {
    for (size_t row = first; row < last; row++)
        for (size_t i = 0; i < args->width; i++)
            if (words(args->out, row)[i] == INT32_MIN)
                words(args->out, row)[i] = 0;
}

PLANT(other_nan) {
    for (size_t row = first; row < last; row++)
        for (size_t i = 0; i < args->width; i++)
            if ((words(args->out, row)[i] & INT32_MAX) > 0x7f800000)
                words(args->out, row)[i] = -2;
}

PLANT(wrong_in_later_tiles) {
    for (struct fs_matmul_part part; first < last; first += part.items)
        if ((part = fs_matmul_part(args, first, last)).first_token)
            words(args->out, part.first_token)[part.first_row] ^= 1;
}

PLANT(wrong_activation_code) {
    for (size_t row = first; row < last && args->width; row++)
        ((struct fs_a32 *)fs_row(args->out, row))->codes[31] /= 2;
}

static void ignores_the_window(FS_KERNEL_PARAMETERS) {
    struct fs_args changed = *args;
    changed.window = 0;
    reference(&changed, first, last, scratch);
}

/* Any instruction set will do as the planted kernel's home, since the kernel is plain C. */
static enum fs_isa open_a_home(void) {
    enum fs_isa isa = FS_ISA_scalar + 1;
    while (!fs_isa_of_this_architecture(isa))
        isa++;
    fs_registry.limit = FS_ISA_NONE;
    fs_registry.built |= 1u << isa;
    fs_registry.cpu.present = fs_registry.cpu.usable = fs_isa_needs(isa);
    return isa;
}

static bool says(const char *text) { return strstr(fatsimd_error(), text); }

static fatsimd_status verify_planted(const char *name, fs_kernel_function *planted, uint64_t *digest) {
    const enum fs_isa isa = open_a_home();
    struct fs_kernel *kernel = fs_find_kernel(name, NULL);
    fs_kernel_function *original = kernel->variants[isa];
    char variant[2 * FS_NAME_BYTES];
    snprintf(variant, sizeof variant, "%s.%s", name, fs_isa_name(isa));
    reference = kernel->variants[FS_ISA_scalar];
    kernel->variants[isa] = planted;
    fatsimd_status status = fatsimd_verify(variant, 0, 8, digest);
    kernel->variants[isa] = original;
    CHECK(status == FATSIMD_OK || says(variant));
    return status;
}

static bool caught(const char *name, fs_kernel_function *planted, const char *text) {
    bool mismatch = verify_planted(name, planted, NULL) == FATSIMD_MISMATCH;
    puts(mismatch ? fatsimd_error() : "not caught");
    return mismatch && says(text);
}

static void test_wrong_kernels_are_caught(void) {
    CHECK(caught("add", one_ulp_in_a_tail, "row 0, element ") && says("width "));
    CHECK(caught("rmsnorm", past_the_row, "outside its output, 0 bytes past the end of row"));
    CHECK(caught("softmax", before_the_output, "outside its output, at byte -4 of row 0"));
    CHECK(caught("argmax", writes_its_input, "outside its output"));
    CHECK(caught("silu_gate", loses_the_sign_of_zero, "is 0x00000000, but the reference has 0x80000000"));
    CHECK(caught("matmul.q4_0", wrong_in_later_tiles, "q4_0 weights, tile "));
    CHECK(caught("quantize.a32", wrong_activation_code, "matmul of "));
    CHECK(caught("attention.f16", ignores_the_window, "positions, window "));
}

static void test_digests(void) {
    uint64_t scalar, other;
    CHECK(fatsimd_verify("softmax.scalar", 0, 8, &scalar) == FATSIMD_OK);
    CHECK(verify_planted("softmax", other_nan, &other) == FATSIMD_OK && other == scalar);
    CHECK(fatsimd_verify("softmax.scalar", 1, 8, &other) == FATSIMD_OK && other != scalar);
    CHECK(fatsimd_verify("softmax.scalar", 0, 6, &other) == FATSIMD_OK && other != scalar);
}

/* As if another thread threw the switch while the cases run. */
static void switches_itself_off(FS_KERNEL_PARAMETERS) {
    reference(args, first, last, scratch);
    fs_find_kernel("gather", NULL)->switched_off = ~1u;
}

static void test_refusals(void) {
    CHECK(caught("gather", switches_itself_off, "another kernel ran in its place"));
    CHECK(verify_planted("gather", other_nan, NULL) == FATSIMD_UNSUPPORTED && says("switched off"));
    CHECK(verify_planted("add", NULL, NULL) == FATSIMD_UNSUPPORTED && says("not_built"));
    CHECK(fatsimd_verify("add.amx", 0, 1, NULL) == FATSIMD_UNSUPPORTED && says("add.amx may not run"));
    CHECK(fatsimd_verify("subtract.scalar", 0, 1, NULL) == FATSIMD_INVALID && says("subtract"));
    CHECK(fatsimd_verify("scalar", 0, 1, NULL) == FATSIMD_INVALID && says("instruction set"));
    CHECK(fatsimd_verify("add.scalar", 0, 0, NULL) == FATSIMD_INVALID);
    CHECK(fatsimd_verify(NULL, 0, 1, NULL) == FATSIMD_INVALID);
}

int main(void) {
    CHECK(fs_start() == FATSIMD_OK);
    test_wrong_kernels_are_caught();
    test_digests();
    test_refusals();
}
