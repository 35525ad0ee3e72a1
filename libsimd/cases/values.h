/* Seeded values for test cases. They are made from integers alone, so they are the same on every
 * platform and in every floating-point mode. C leaves the order of arguments and operands open, so no
 * expression here or in a caller may draw twice. */
#ifndef FS_CASES_VALUES_H
#define FS_CASES_VALUES_H

#include "base/random.h"
#include "kernels/kernel.h"

enum fs_distribution {
    FS_TYPICAL, /* what a model holds, with a few zeros and subnormals */
    FS_EXTREME, /* the largest codes and sums, and ties of every rounding */
    FS_SPECIAL  /* also huge and tiny rows, infinities and NaN; most rows stay finite */
};

static inline size_t fs_between(uint64_t *random, size_t least, size_t most) {
    return least + (size_t)(fs_random(random) % (most - least + 1));
}

static inline bool fs_one_in(uint64_t *random, size_t n) { return fs_random(random) % n == 0; }

#define FS_PICK(random, array) (array)[fs_between(random, 0, FS_COUNT(array) - 1)]

/* A float of either sign whose exponent is from `least` to `most`; -127 gives subnormals. */
float fs_draw_float(uint64_t *random, int least, int most);

/* One row of floats. */
void fs_draw_floats(uint64_t *random, enum fs_distribution distribution, fs_f32 *row, size_t count);

/* What each byte of a stored block holds. fs_probe_layout finds that by feeding the format's decoder. */
struct fs_block_layout {
    enum fs_format_id id;
    const struct fs_format *format;
    enum fs_byte_role { FS_CODE_BYTE, FS_SUB_CODE_BYTE, FS_SCALE_BYTE } roles[sizeof(struct fs_block)];
    size_t scales[2], scale_count; /* the offsets of the scale and the minimum */
};

void fs_probe_layout(enum fs_format_id format, struct fs_block_layout *layout);

/* One row in a weight format. */
void fs_draw_stored(uint64_t *random, enum fs_distribution distribution, const struct fs_block_layout *layout,
                    uint8_t *row, size_t bytes);

/* Gives every NaN in a stored row the same sign and payload. */
void fs_canonicalize(const struct fs_block_layout *layout, uint8_t *row, size_t bytes);

#endif
