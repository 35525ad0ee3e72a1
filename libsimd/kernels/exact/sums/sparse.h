/* exact_spmm: a CSR matrix times a dense one. An item is FS_SPARSE_ROWS rows. */
#ifndef FS_KERNELS_SUMS_SPARSE_H
#define FS_KERNELS_SUMS_SPARSE_H

#include "kernels/exact/sums/sums.h"

typedef int64_t fs_i64 __attribute__((aligned(1)));

enum { FS_SPARSE_ROWS = 128 };

/* The sizes are the operation's, and the pointers one problem's. */
struct fs_sparse {
    size_t rows, columns, vectors, stored;
    bool wide; /* indices are int64, not int32 */
    enum fs_rounding rounding;
    const fs_f64 *values, *x;
    const void *indices, *starts;
    uint8_t *out;
};

FS_INLINE size_t fs_sparse_index(bool wide, const void *indices, size_t i) {
    return (size_t)(wide ? ((const fs_i64 *)indices)[i] : ((const fs_i32 *)indices)[i]);
}

FS_INLINE struct fs_sparse fs_sparse_problem(const struct fs_args *args, size_t problem) {
    struct fs_sparse s = *(const struct fs_sparse *)args->more;
    s.values = fs_row(args->in[0], problem);
    s.indices = fs_row(args->in[1], problem);
    s.starts = fs_row(args->in[2], problem);
    s.x = fs_row(args->in[3], problem);
    s.out = fs_row(args->out, problem);
    return s;
}

typedef void fs_sparse_rows(const struct fs_sparse *s, size_t first, size_t last);

/* Does the items with a variant's way of doing rows. */
void fs_sparse_items(const struct fs_args *args, size_t first, size_t last, fs_sparse_rows *rows);

/* Writes one result through the long accumulator. */
void fs_sparse_result(const struct fs_sparse *s, size_t row, size_t vector);

fs_kernel_function fs_sparse_reference;

#endif
