/* Size arithmetic. Products and sums saturate, so an overflow ends as a refused allocation. */
#ifndef FS_BASE_SIZES_H
#define FS_BASE_SIZES_H

#include "base/sanitizers.h"

#include <stddef.h>
#include <stdint.h>

#if FS_SANITIZED
#define FS_INLINE static inline __attribute__((unused))
#else
#define FS_INLINE static inline __attribute__((always_inline))
#endif
#define FS_COUNT(array) (sizeof(array) / sizeof *(array))

/* The bound on every dimension that a caller gives. Products of two never overflow. */
#define FS_MAX_DIMENSION ((size_t)1 << 28)

enum { FS_LINE = 64 };

FS_INLINE size_t fs_min(size_t a, size_t b) { return a < b ? a : b; }
FS_INLINE size_t fs_max(size_t a, size_t b) { return a > b ? a : b; }
FS_INLINE size_t fs_ceil_div(size_t a, size_t b) { return a / b + (a % b != 0); }

FS_INLINE size_t fs_add(size_t a, size_t b) {
    size_t sum;
    return __builtin_add_overflow(a, b, &sum) ? SIZE_MAX : sum;
}

FS_INLINE size_t fs_mul(size_t a, size_t b) {
    size_t product;
    return __builtin_mul_overflow(a, b, &product) ? SIZE_MAX : product;
}

FS_INLINE size_t fs_round_up(size_t a, size_t step) { return fs_mul(fs_ceil_div(a, step), step); }

/* Rounds a stride up to an odd number of cache lines, so that rows do not fall into a few cache sets. */
FS_INLINE size_t fs_odd_lines(size_t bytes) { return fs_round_up(bytes, FS_LINE) | FS_LINE; }

/* The size of the fewest equal parts, none larger than `most`, that cover `total`. */
FS_INLINE size_t fs_even_part(size_t total, size_t most) {
    return total ? fs_ceil_div(total, fs_ceil_div(total, most)) : most;
}

#endif
