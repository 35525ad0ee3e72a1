/* What this CPU can execute, and how many threads to use on it. */
#ifndef FS_CPU_CPU_H
#define FS_CPU_CPU_H

#include "base/json.h"

#include <stdbool.h>
#include <stdint.h>

/* Every feature that some target attribute names or implies. */
/* clang-format off */
#define FS_FEATURES(X) \
    X(FS_SSE3, "sse3") X(FS_SSSE3, "ssse3") X(FS_SSE41, "sse41") X(FS_SSE42, "sse42") \
    X(FS_POPCNT, "popcnt") X(FS_AVX, "avx") X(FS_AVX2, "avx2") X(FS_FMA, "fma") X(FS_F16C, "f16c") \
    X(FS_AVXVNNI, "avxvnni") X(FS_AVX512F, "avx512f") X(FS_AVX512BW, "avx512bw") \
    X(FS_AVX512DQ, "avx512dq") X(FS_AVX512VL, "avx512vl") X(FS_AVX512VNNI, "avx512vnni") \
    X(FS_AMX_TILE, "amx_tile") X(FS_AMX_INT8, "amx_int8") \
    X(FS_NEON, "neon") X(FS_DOTPROD, "dotprod") X(FS_I8MM, "i8mm")
/* clang-format on */

#define FS_FEATURE_ENUMERATOR(id, name) id,
enum fs_feature { FS_FEATURES(FS_FEATURE_ENUMERATOR) FS_FEATURE_COUNT };

#define FS_BIT(feature) (UINT64_C(1) << (feature))

#define FS_AMX_FEATURES (FS_BIT(FS_AMX_TILE) | FS_BIT(FS_AMX_INT8))

enum fs_architecture { FS_X86_64, FS_ARM64 };

/* A number and where it came from. When it is not `known`, `source` says why. */
struct fs_fact {
    int64_t value;
    bool known;
    const char *source;
};

/* The same for printable ASCII text, which is empty when unknown. */
struct fs_label {
    char text[64];
    const char *source;
};

enum fs_cache { FS_L1D, FS_L2, FS_L3, FS_CACHE_COUNT };

enum fs_core_class { FS_PERFORMANCE, FS_EFFICIENCY, FS_CORE_CLASS_COUNT };

struct fs_core_count {
    int logical;
    int physical;
};

/* Plain data: it may be copied, and every string that it points to is a literal. */
struct fs_cpu {
    uint64_t present; /* FS_BITs that the CPU reports */
    uint64_t usable;  /* those of them whose registers the OS saves, or grants on request */
    int allowed_cpus; /* the lesser of the affinity mask and the quota; at least 1 */
    int threads;      /* the default pool size: no more than that, nor than the performance cores */

    enum fs_architecture architecture;
    struct fs_label vendor;
    struct fs_label name;
    struct fs_fact emulated; /* 1 when this code is being translated for another architecture */

    const char *feature_source[FS_FEATURE_COUNT]; /* NULL for the other architecture's features */
    const char *feature_reason[FS_FEATURE_COUNT]; /* why one is present but not usable; else NULL */

    struct fs_fact cache_bytes[FS_CACHE_COUNT]; /* of one instance, as the fastest allowed core sees it */
    struct fs_fact logical_cores;
    struct fs_fact physical_cores;
    struct fs_core_count classes[FS_CORE_CLASS_COUNT]; /* all zero when unknown */
    const char *class_source;
    struct fs_fact numa_nodes;
    struct fs_fact affinity;        /* logical CPUs in the mask */
    struct fs_fact quota_millicpus; /* unknown when there is no limit */
    const char *threads_source;     /* the bound that decided `threads` */
};

const char *fs_feature_name(enum fs_feature feature);

/* Reads this machine and decodes the readings. It cannot fail: what is unknown is left out. */
void fs_cpu_detect(struct fs_cpu *cpu);

/* Asks the OS for the AMX tile registers; no tile instruction may run until this has returned true.
 * Detection leaves it out because a grant is process-wide and for good, and enlarges signal frames.
 * A refusal takes AMX out of `cpu->usable` and records why, so nobody may be reading `cpu` meanwhile. */
bool fs_cpu_request_amx(struct fs_cpu *cpu);

/* Writes the object "cpu": every fact with its source, or null with the reason. */
void fs_cpu_describe(const struct fs_cpu *cpu, struct fs_json *json);

#endif
