/* A kernel is a function that does the work items from `first` up to `last`. It never allocates, starts
 * a thread or checks an argument; its caller has done that. Any split of the items gives the same bits.
 * An item is a row of the batch, unless the family's header says otherwise. */
#ifndef FS_KERNELS_KERNEL_H
#define FS_KERNELS_KERNEL_H

#include "kernels/formats/packed.h"

/* Raised by any change to the bits of a result. */
enum { FS_NUMERICS_VERSION = 1 };

enum { FS_WORD = 4, FS_DOUBLE = 8 }; /* the bytes of a float32 or an int32, and of a float64 */

/* Callers' buffers have any alignment. */
typedef float fs_f32 __attribute__((aligned(1)));
typedef int32_t fs_i32 __attribute__((aligned(1)));
typedef uint16_t fs_u16 __attribute__((aligned(1)));

/* Rows that are `stride` bytes apart. */
struct fs_view {
    uint8_t *data;
    size_t stride;
};

FS_INLINE void *fs_row(struct fs_view view, size_t row) { return view.data + row * view.stride; }
FS_INLINE size_t fs_index(struct fs_view view, size_t row) { return (size_t)*(fs_i32 *)fs_row(view, row); }

struct fs_weights {
    uint8_t *panels;
    size_t rows, columns, panel_bytes;
};

FS_INLINE uint8_t *fs_panel_of(const struct fs_weights *weights, size_t row) {
    return weights->panels + row / FS_PANEL * weights->panel_bytes;
}

/* One layer of a KV cache. */
struct fs_pages {
    uint8_t *const *table; /* [sequence][page] */
    size_t per_sequence;
    size_t layer_offset; /* within a page */
};

enum { FS_INPUTS = 4 };

/* A kernel's operands and settings. Most are fatsimd_op's fields of the same names. */
struct fs_args {
    size_t rows, width;
    struct fs_view out, in[FS_INPUTS];
    enum fs_format_id format;
    float value;
    struct fs_weights weights;
    size_t tile, prefetch;
    struct fs_pages pages;
    size_t heads, kv_heads, head_size, window;
    size_t split;     /* attention: the chunks that each row is split into, or 0 */
    const void *more; /* what only one family needs, as a struct in its header */
};

/* `scratch` is this thread's own, aligned to a cache line, and of the size that the family states. */
#define FS_KERNEL_PARAMETERS                                                                                 \
    const struct fs_args *args, size_t first, size_t last, __attribute__((unused)) void *scratch
typedef void fs_kernel_function(FS_KERNEL_PARAMETERS);

/* A variant's file defines an array of these, ended by {0}. */
struct fs_kernel_entry {
    const char *operation; /* "matmul.q4_0" */
    fs_kernel_function *function;
};

#endif
