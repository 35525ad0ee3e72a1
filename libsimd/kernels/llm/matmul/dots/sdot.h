#include "kernels/llm/matmul/dots/sdot_steps.h"

INLINE void dot_of_groups(DOT_PARAMETERS) { sdot_dots(p, segment, first, bias, dots); }

INLINE vi unpacked_codes(const struct fs_format *f, const uint8_t *block, int index, int v) {
    return packed_field(f, block, CODES, index, v);
}
