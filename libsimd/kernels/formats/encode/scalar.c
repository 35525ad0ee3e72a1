/* fs_encode_scalar: quantize.* for the integer formats that the family "convert" does not write. */
#include "kernels/formats/encode/search.h"
#include "kernels/formats/encode/store.h"

/* clang-format off */
#define ENCODED_FORMATS(X) \
    X(q4_1) X(q5_0) X(q5_1) X(mxfp4) X(iq4_nl) X(iq4_xs) X(q2_k) X(q3_k) X(q4_k) X(q5_k) X(q6_k)
/* clang-format on */

/* A block with NaN or infinity must not decode to ordinary weights, so it gets a NaN scale. GGUF decodes MX's
 * NaN as 2^127, which the largest code then takes to infinity. */
FS_INLINE void poison(const struct fs_format *f, struct fs_block *block) {
    *block = (struct fs_block){.scale = f->power_scale ? 0xff : 0x7e00};
    memset(block->codes, last_code(f), f->block);
}

FS_INLINE void quantize(const struct fs_format *f, void (*store)(const struct fs_block *, uint8_t *),
                        const struct fs_args *args, size_t first, size_t last) {
    struct cells cells;
    if (f->table && fs_is_searched(f))
        fill_cells(f, &cells);
    for (size_t row = first; row < last; row++) {
        const fs_f32 *x = fs_row(args->in[0], row);
        uint8_t *to = fs_row(args->out, row);
        for (size_t i = 0; i < args->width; i += f->block, to += f->bytes) {
            struct fs_block block;
            if (__builtin_isnan(largest_magnitude(x + i, f->block)))
                poison(f, &block);
            else if (f->power_scale)
                round_to_fp4(f, x + i, &block);
            else if (fs_is_searched(f))
                search(f, &cells, x + i, &block);
            else
                round_evenly(f, x + i, &block);
            store(&block, to);
        }
    }
}

#define DEFINE_WRITER(id)                                                                                    \
    static void quantize_##id(FS_KERNEL_PARAMETERS) {                                                        \
        quantize(&fs_formats[FS_##id], store_##id, args, first, last);                                       \
    }
ENCODED_FORMATS(DEFINE_WRITER)

#define WRITER_ENTRY(id) {"quantize." #id, quantize_##id},
const struct fs_kernel_entry fs_encode_scalar[] = {ENCODED_FORMATS(WRITER_ENTRY){0}};
