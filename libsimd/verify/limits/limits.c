/* Times the probes on the pool that the kernels use. */
#include "base/memory.h"
#include "base/os.h"
#include "base/status.h"
#include "verify/limits/probed.h" /* made by the build */
#include "verify/limits/probes.h"
#include "runtime/pool.h"
#include "runtime/registry.h"

#include <string.h>

#define DECLARE_PROBES(isa) extern const struct fs_probes fs_probes_##isa;
FS_PROBED(DECLARE_PROBES)

#define PROBES_ROW(isa) [FS_ISA_##isa] = &fs_probes_##isa,
static const struct fs_probes *const probes[FS_ISA_COUNT] = {FS_PROBED(PROBES_ROW)};

/* What a thread does in one pass: milliseconds, so that waking the workers does not show. */
enum { PASS_STEPS = 1 << 21, PASS_BYTES = 64 << 20 };

struct pass {
    size_t (*compute)(size_t steps);
    void (*read)(const uint8_t *data, size_t stretch);
    const uint8_t *data;
    size_t stretch;
    _Atomic uint64_t work;
};

static void do_shares(void *context, size_t first, size_t last, int thread) {
    struct pass *pass = context;
    const size_t bytes = FS_READ_STREAMS * pass->stretch;
    (void)thread;
    for (size_t share = first; share < last; share++) {
        uint64_t work = 0;
        if (pass->compute)
            work = pass->compute(PASS_STEPS);
        else
            for (; work < PASS_BYTES; work += bytes)
                pass->read(pass->data + share * bytes, pass->stretch);
        atomic_fetch_add(&pass->work, work);
    }
}

static double best_rate(struct pass *pass, int threads, double seconds) {
    double best = 0, spent = 0;
    fs_pool_grow(threads);
    do {
        atomic_store(&pass->work, 0);
        const uint64_t start = fs_now();
        fs_pool_run(&(struct fs_job){
            .function = do_shares, .context = pass, .last = (size_t)threads, .grain = 1, .threads = threads});
        const double took = (double)(fs_now() - start + 1) / 1e9;
        const double rate = (double)atomic_load(&pass->work) / took;
        best = rate > best ? rate : best;
        spent += took;
    } while (spent < seconds);
    return best;
}

static fatsimd_status read_rate(enum fs_isa isa, size_t bytes, int threads, double seconds, double *rate) {
    const size_t streams = FS_READ_STREAMS * (size_t)threads, lines = bytes / streams / FS_LINE;
    FS_REQUIRE(lines, "fatsimd_limit: %d threads need at least %zu bytes to read", threads,
               streams * FS_LINE);
    uint8_t *data = fs_allocate(bytes, "measuring the memory's speed");
    if (!data)
        return FATSIMD_NO_MEMORY;
    memset(data, 1, bytes); /* untouched pages would all be the one zero page */
    /* An odd count of lines keeps the streams out of each other's cache sets. */
    struct pass pass = {.read = probes[isa]->read, .data = data, .stretch = ((lines - 1) | 1) * FS_LINE};
    *rate = best_rate(&pass, threads, seconds);
    fs_free(data);
    return FATSIMD_OK;
}

fatsimd_status fatsimd_limit(const char *name, const char *isa_name, size_t bytes, int threads,
                             double seconds, double *per_second) {
    enum fs_isa isa;
    FS_TRY(fs_start());
    FS_REQUIRE(name && isa_name && per_second, "fatsimd_limit: an argument is NULL");
    FS_REQUIRE(seconds >= 0 && seconds <= 60, "fatsimd_limit: the time must be from 0 to 60 seconds");
    FS_TRY(fs_find_isa(isa_name, "fatsimd_limit", &isa));
    FS_TRY(fs_resolve_threads(&threads));
    const enum fs_reason reason = fs_isa_rejection(isa);
    if (reason)
        return FS_FAIL(FATSIMD_UNSUPPORTED, "%s may not run: %s", isa_name, fs_reason_text(reason));
    if (!strcmp(name, "read"))
        return read_rate(isa, bytes, threads, seconds, per_second);

    FS_REQUIRE(!strcmp(name, "float32") || !strcmp(name, "int8"),
               "fatsimd_limit: no limit is named '%.64s'; the names are float32, int8, read", name);
    struct pass pass = {.compute = strcmp(name, "int8") ? probes[isa]->float32 : probes[isa]->int8};
    if (!pass.compute)
        return FS_FAIL(FATSIMD_UNSUPPORTED, "%s has no vector unit whose peak could be measured", isa_name);
    *per_second = best_rate(&pass, threads, seconds);
    return FATSIMD_OK;
}
