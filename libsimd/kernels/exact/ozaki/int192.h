/* Wide enough for any sum of 2^28 products of 64-bit integers. */
#ifndef FS_KERNELS_OZAKI_INT192_H
#define FS_KERNELS_OZAKI_INT192_H

#include "kernels/exact/sums/accumulator.h"

struct fs_int192 {
    fs_u128 low;
    uint64_t high; /* two's complement */
};

FS_INLINE void fs_int192_add(struct fs_int192 *sum, fs_i128 x) {
    sum->high += (uint64_t)__builtin_add_overflow(sum->low, (fs_u128)x, &sum->low) - (x < 0);
}

FS_INLINE bool fs_int192_fits_64(const struct fs_int192 *sum) {
    const int64_t low = (int64_t)sum->low;
    return sum->low == (fs_u128)(fs_i128)low && sum->high == (uint64_t)(low >> 63);
}

FS_INLINE void fs_int192_store(const struct fs_int192 *sum, void *to) {
    const uint64_t words[] = {(uint64_t)sum->low, (uint64_t)(sum->low >> 64), sum->high};
    memcpy(to, words, sizeof words);
}

#endif
