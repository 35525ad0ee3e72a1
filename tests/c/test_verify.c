/* test_verify [CASES [SEED [ISA]]] verifies every kernel that may run here, from that set up. It prints the instruction set, the
 * numerics version, a line for each operation with its digest and the variants that gave it, and a
 * digest of them all. A kernel that fails gets a line that starts with FAILED. */
#include "check.h"
#include "runtime/registry.h"

static bool failed;

/* Below `narrowest`, kernels only run to show whether they share a wider one's failure. */
static uint64_t verify_operation(const struct fs_kernel *kernel, uint64_t seed, size_t cases,
                                 enum fs_isa narrowest) {
    uint64_t digests[FS_ISA_COUNT] = {0};
    bool passed[FS_ISA_COUNT] = {0}, is_suspect = false;
    enum fs_isa last = FS_ISA_NONE;
    for (enum fs_isa isa = FS_ISA_COUNT; isa-- > (is_suspect ? FS_ISA_scalar : narrowest);) {
        if (fs_select(kernel, isa).effective != isa)
            continue;
        char variant[2 * FS_NAME_BYTES];
        snprintf(variant, sizeof variant, "%s.%s", kernel->name, fs_isa_name(isa));
        if (!(passed[isa] = !fatsimd_verify(variant, seed, cases, &digests[isa])))
            printf("FAILED %s\n", fatsimd_error());
        is_suspect |= !passed[isa];
        last = isa;
    }
    if (last == FS_ISA_NONE)
        return 0;
    for (enum fs_isa isa = 0; isa < FS_ISA_COUNT; isa++)
        if (passed[isa] && digests[isa] != digests[last]) {
            printf("FAILED %s.%s, its digest is not the reference's\n", kernel->name, fs_isa_name(isa));
            passed[isa] = false;
            is_suspect = true;
        }
    failed |= is_suspect;
    printf("%s %016llx", kernel->name, (unsigned long long)digests[last]);
    for (enum fs_isa isa = 0; isa < FS_ISA_COUNT; isa++)
        if (passed[isa])
            printf(" %s", fs_isa_name(isa));
    printf("\n");
    fflush(stdout);
    return digests[last];
}

int main(int argc, char **argv) {
    const size_t cases = argc > 1 ? strtoul(argv[1], NULL, 10) : 13; /* one of each scenario */
    const uint64_t seed = argc > 2 ? strtoul(argv[2], NULL, 10) : 0;
    const char *isa;
    CHECK(fatsimd_isa(&isa) == FATSIMD_OK);
    enum fs_isa narrowest = FS_ISA_scalar;
    CHECK(argc <= 3 || fs_find_isa(argv[3], "the third argument", &narrowest) == FATSIMD_OK);
    printf("isa %s\nnumerics %d\n", isa, FS_NUMERICS_VERSION);
    uint64_t combined = 0; /* a sum, so that the registry's order does not matter */
    for (size_t i = 0; i < fs_registry.kernel_count; i++)
        combined += verify_operation(&fs_registry.kernels[i], seed, cases, narrowest);
    printf("digest %016llx\n", (unsigned long long)combined);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
