/* The audio kernels are no operations of a plan, so they have cases of their own. */
#ifndef FS_VERIFY_DSP_H
#define FS_VERIFY_DSP_H

#include "runtime/registry.h"

static inline bool fs_is_dsp(const struct fs_operation *operation) {
    return !strncmp(operation->name, "dsp_", 4);
}

/* As fatsimd_verify, for a kernel that may run. */
fatsimd_status fs_verify_dsp(const struct fs_operation *operation, enum fs_isa isa, uint64_t seed,
                             size_t cases, uint64_t *digest);

#endif
