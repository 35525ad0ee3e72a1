/* Real and complex numbers with 124 bits after the point. A product is cut off, and errs by a few units. */
#ifndef FS_KERNELS_FOURIER_FIXED_H
#define FS_KERNELS_FOURIER_FIXED_H

#include "kernels/exact/sums/accumulator.h"

enum { POINT = 124, HALF = POINT / 2 };

#define ONE ((fs_i128)1 << POINT)

struct complex {
    fs_i128 real, imaginary;
};

/* Both halves of a number below 2 are signed words, so a product of two halves is one instruction. */
FS_INLINE int64_t upper(fs_i128 x) { return (int64_t)(x >> HALF); }
FS_INLINE int64_t lower(fs_i128 x) { return (int64_t)((uint64_t)x & ((UINT64_C(1) << HALF) - 1)); }

/* The empty asm keeps the compiler from widening a half back into a number with two words. */
FS_INLINE fs_i128 whole_product(int64_t a, int64_t b) {
    __asm__("" : "+r"(a), "+r"(b));
    return (fs_i128)a * b;
}

FS_INLINE fs_i128 main_terms(fs_i128 a, fs_i128 b) { return whole_product(upper(a), upper(b)); }

FS_INLINE fs_i128 cross_terms(fs_i128 a, fs_i128 b) {
    return whole_product(upper(a), lower(b)) + whole_product(lower(a), upper(b));
}

FS_INLINE fs_i128 times(fs_i128 a, fs_i128 b) { return main_terms(a, b) + (cross_terms(a, b) >> HALF); }

FS_INLINE struct complex product(struct complex a, struct complex b) {
    return (struct complex){
        main_terms(a.real, b.real) - main_terms(a.imaginary, b.imaginary) +
            ((cross_terms(a.real, b.real) - cross_terms(a.imaginary, b.imaginary)) >> HALF),
        main_terms(a.real, b.imaginary) + main_terms(a.imaginary, b.real) +
            ((cross_terms(a.real, b.imaginary) + cross_terms(a.imaginary, b.real)) >> HALF)};
}

/* (whole 2^128 + x) / divisor, for whole < divisor < 2^32. Not every platform's library divides 128 bits. */
static inline fs_u128 quotient(uint64_t whole, fs_u128 x, uint64_t divisor) {
    fs_u128 result = 0;
    for (int shift = 96; shift >= 0; shift -= 32) {
        whole = whole << 32 | (uint32_t)(x >> shift);
        result = result << 32 | whole / divisor;
        whole %= divisor;
    }
    return result;
}

/* exp(-2 pi i k / n) for k < n < 2^32, from its series within a quadrant. */
static inline struct complex root_of_unity(size_t k, size_t n) {
    const fs_i128 half_pi = (fs_i128)0x1921fb54442d1846 << 64 | 0x9898cc51701b839a;
    const fs_i128 angle = times(half_pi, (fs_i128)(quotient(4 * k % n, 0, n) >> (128 - POINT)));
    fs_i128 parts[4] = {0}, term = ONE; /* by the power of -i */
    for (size_t power = 0; term > 0; power++) {
        parts[(power + 4 * k / n) % 4] += term;
        term = times(term, (fs_i128)quotient(0, (fs_u128)angle, power + 1));
    }
    return (struct complex){parts[0] - parts[2], parts[3] - parts[1]};
}

#endif
