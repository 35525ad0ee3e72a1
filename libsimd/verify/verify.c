/* Holds a kernel to its scalar reference: the same bits, no other byte touched, and counters that show
 * that it ran. */
#include "base/memory.h"
#include "base/status.h"
#include "verify/case.h"
#include "verify/products.h"
#include "verify/dsp.h"

#include <stdio.h>

struct verdict {
    const struct fs_operation *operation;
    enum fs_isa isa;
    uint64_t digest, calls, gated;
};

static size_t first_difference(const uint8_t *a, const uint8_t *b, size_t begin, size_t end) {
    if (!memcmp(a + begin, b + begin, end - begin))
        return end;
    while (a[begin] == b[begin])
        begin++;
    return begin;
}

/* All but the output's rows must be as it was: the guards, and the inputs too. */
static fatsimd_status check_untouched(const struct fs_case *c, const struct fs_trial *trial) {
    const struct fs_operand *out = &c->call.out;
    for (size_t row = 0, begin = 0; row <= out->rows; row++) {
        const size_t end = row < out->rows ? out->start + row * out->stride : c->image_bytes;
        const size_t at = first_difference(c->image, trial->image, begin, end);
        if (at < end && row)
            return FS_FAIL(FATSIMD_MISMATCH, "%s wrote outside its output, %zu bytes past the end of row %zu",
                           fs_isa_name(trial->isa), at - begin, row - 1);
        if (at < end)
            return FS_FAIL(FATSIMD_MISMATCH, "%s wrote outside its output, at byte %td of row 0",
                           fs_isa_name(trial->isa), (ptrdiff_t)at - (ptrdiff_t)out->start);
        begin = end + out->bytes;
    }
    return FATSIMD_OK;
}

static fatsimd_status compare_row(const struct fs_case *c, size_t row, const uint8_t *expected,
                                  const uint8_t *found) {
    const struct fs_format *f = &fs_formats[c->result];
    const size_t size = fs_is_float(f) ? f->bytes : 1,
                 at = first_difference(expected, found, 0, c->call.out.bytes);
    if (at == c->call.out.bytes)
        return FATSIMD_OK;
    unsigned expected_bits = 0, found_bits = 0;
    memcpy(&expected_bits, expected + at / size * size, size);
    memcpy(&found_bits, found + at / size * size, size);
    return FS_FAIL(FATSIMD_MISMATCH, "row %zu, %s %zu is 0x%0*x, but the reference has 0x%0*x", row,
                   size > 1 ? "element" : "byte", at / size, 2 * (int)size, found_bits, 2 * (int)size,
                   expected_bits);
}

void fs_absorb(uint64_t *digest, const uint8_t *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, data + i, fs_min(bytes - i, sizeof word));
        word ^= *digest;
        *digest = fs_random(&word);
    }
}

static fatsimd_status judge(const struct fs_case *c, struct fs_trial *reference, struct fs_trial *subject,
                            struct verdict *verdict) {
    FS_TRY(fs_run_trial(c, reference));
    FS_TRY(check_untouched(c, reference));
    FS_TRY(fs_run_trial(c, subject));
    FS_TRY(check_untouched(c, subject));
    const bool gated = c->call.rows && c->call.rows < fs_least_rows(verdict->isa);
    if (subject->calls != (gated ? 0 : reference->calls))
        return FS_FAIL(FATSIMD_MISMATCH, "the counters show that another kernel ran in its place");
    verdict->calls += subject->calls;
    verdict->gated += gated;

    const struct fs_operand *out = &c->call.out;
    struct fs_anatomy result;
    fs_dissect(c->result, &result);
    for (size_t row = 0; row < out->rows; row++) {
        const size_t start = out->start + row * out->stride;
        if (!c->gives_indices) {
            fs_canonicalize(&result, reference->image + start, out->bytes);
            fs_canonicalize(&result, subject->image + start, out->bytes);
        }
        FS_TRY(compare_row(c, row, reference->image + start, subject->image + start));
        fs_absorb(&verdict->digest, subject->image + start, out->bytes);
    }
    return FATSIMD_OK;
}

static fatsimd_status try_case(const struct fs_case *c, struct verdict *verdict) {
    const int threads = verdict->isa == FS_ISA_scalar || c->number % 2 ? 3 : 1;
    struct fs_trial reference = {verdict->operation, FS_ISA_scalar, 1, NULL, 0};
    struct fs_trial subject = {verdict->operation, verdict->isa, threads, NULL, 0};
    fatsimd_status status = FATSIMD_NO_MEMORY;
    if ((reference.image = fs_allocate(c->image_bytes, "a test case")) &&
        (subject.image = fs_allocate(c->image_bytes, "a test case")))
        status = judge(c, &reference, &subject, verdict);
    fs_free(reference.image);
    fs_free(subject.image);
    if (!status)
        return FATSIMD_OK;
    char shape[240];
    fs_describe_case(c, shape, sizeof shape);
    return FS_FAIL(status, "case %zu (%s, %d thread%s): %s", c->number, shape, threads,
                   threads > 1 ? "s" : "", fatsimd_error());
}

static fatsimd_status try_number(uint64_t seed, size_t number, struct verdict *verdict) {
    if (fs_is_of_products(verdict->operation))
        return fs_try_product(verdict->operation, verdict->isa, seed, number, &verdict->digest,
                              &verdict->calls);
    struct fs_case c;
    fatsimd_status status = fs_make_case(&c, verdict->operation->name, seed, number);
    if (!status)
        status = try_case(&c, verdict);
    fs_free_case(&c);
    return status;
}

fatsimd_status fatsimd_verify(const char *kernel, uint64_t seed, size_t cases, uint64_t *digest) {
    struct fs_operation *operation;
    enum fs_isa isa;
    FS_TRY(fs_start());
    FS_REQUIRE(kernel, "fatsimd_verify: the kernel's name is NULL");
    FS_REQUIRE(cases, "fatsimd_verify: it takes at least one case");
    FS_TRY(fs_find_kernel(kernel, "fatsimd_verify", &operation, &isa));
    FS_REQUIRE(operation, "fatsimd_verify: %s is an instruction set; name a kernel, such as matmul.q4_0.%s",
               kernel, kernel);
    fs_select(operation, isa); /* asks for the OS's permission, where it takes one */
    const enum fs_reason reason = fs_kernel_rejection(operation, isa);
    if (reason)
        return FS_FAIL(FATSIMD_UNSUPPORTED, "%s may not run: %s (%s)", kernel, fs_reason_text(reason),
                       fs_reason_code(reason));
    if (fs_is_dsp(operation))
        return fs_verify_dsp(operation, isa, seed, cases, digest);

    struct verdict verdict = {operation, isa, 0, 0, 0};
    /* If every case lay below the kernel's shape gate, more follow. They stay out of the digest. */
    for (size_t number = 0; number < cases || (!verdict.calls && verdict.gated && number - cases < 64);
         number++) {
        const fatsimd_status status = try_number(seed, number, &verdict);
        if (digest && number < cases)
            *digest = verdict.digest;
        if (status)
            return FS_FAIL(status, "%s, seed %llu: %s", kernel, (unsigned long long)seed, fatsimd_error());
    }
    if (!verdict.calls)
        return FS_FAIL(FATSIMD_MISMATCH, "%s: the counters show that no case ran it", kernel);
    return FATSIMD_OK;
}
