/* Weights in the packed layout of kernels/formats/packed.h. */
#ifndef FS_STATE_MATRIX_H
#define FS_STATE_MATRIX_H

#include "base/memory.h"
#include "base/ref.h"
#include "runtime/registry.h"

struct fatsimd_matrix {
    struct fs_ref ref;
    enum fs_format_id format;
    struct fs_weights weights;
    struct fs_memory memory; /* empty if the panels are the caller's; they may then be read-only */
};

/* Checks that a row of `columns` is whole blocks of the named format. */
fatsimd_status fs_check_columns(const char *name, size_t columns, enum fs_format_id *format);

/* The kernel that writes rows of `format`. */
fatsimd_status fs_find_quantizer(enum fs_format_id format, const struct fs_kernel **kernel);

#endif
