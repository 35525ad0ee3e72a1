/* A float or a double as its bits, and back. */
#ifndef FS_BASE_BITS_H
#define FS_BASE_BITS_H

#include "base/sizes.h"

/* clang-format off */
#define FS_BIT_CAST(from, to, x) ((union { from given; to taken; }){x}.taken)
/* clang-format on */

FS_INLINE uint32_t bits_of(float x) { return FS_BIT_CAST(float, uint32_t, x); }
FS_INLINE float float_of(uint32_t bits) { return FS_BIT_CAST(uint32_t, float, bits); }
FS_INLINE uint64_t fs_bits_of_double(double x) { return FS_BIT_CAST(double, uint64_t, x); }
FS_INLINE double fs_double_of_bits(uint64_t bits) { return FS_BIT_CAST(uint64_t, double, bits); }

#endif
