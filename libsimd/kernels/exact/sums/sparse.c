/* The scalar parts of exact_spmm: fs_sparse_items, fs_sparse_result and fs_sparse_reference. */
#include "kernels/exact/sums/sparse.h"

void fs_sparse_items(const struct fs_args *args, size_t first, size_t last, fs_sparse_rows *rows) {
    const size_t items = fs_ceil_div(((const struct fs_sparse *)args->more)->rows, FS_SPARSE_ROWS);
    for (size_t item = first; item < last; item++) {
        const struct fs_sparse s = fs_sparse_problem(args, item / items);
        const size_t row = item % items * FS_SPARSE_ROWS;
        rows(&s, row, fs_min(row + FS_SPARSE_ROWS, s.rows));
    }
}

void fs_sparse_result(const struct fs_sparse *s, size_t row, size_t vector) {
    struct fs_accumulator sum = {.saw = FS_SAW_OTHER};
    const size_t end = fs_sparse_index(s->wide, s->starts, row + 1);
    for (size_t i = fs_sparse_index(s->wide, s->starts, row); i < end; i++)
        fs_accumulate_product(&sum, s->values[i],
                              s->x[fs_sparse_index(s->wide, s->indices, i) * s->vectors + vector]);
    fs_round(&sum, s->rounding, s->out + (row * s->vectors + vector) * fs_rounded_bytes(s->rounding));
}

static void reference_rows(const struct fs_sparse *s, size_t first, size_t last) {
    for (size_t row = first; row < last; row++)
        for (size_t vector = 0; vector < s->vectors; vector++)
            fs_sparse_result(s, row, vector);
}

void fs_sparse_reference(FS_KERNEL_PARAMETERS) { fs_sparse_items(args, first, last, reference_rows); }
