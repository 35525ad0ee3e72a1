/* wide_fft: the discrete Fourier transform in fixed point, with 124 bits after the point.
 *
 * A number is the sum of five limbs. Limb i is a multiple of 2^(-24 - 25 i), and, once carried, at most
 * 2^(-25 i). So float32 holds a limb, float64 holds any sum of products that is made here, so no multiply-add
 * rounds, fused or not: limbs are integers that ride in floating-point registers.
 *
 * A transform of a b points is two passes, of b short transforms of a points and then a of b. Each lane
 * of a vector has a short one, and an item is eight of those. Lengths with a prime factor above 7 become a
 * convolution, which is three such transforms. If the phase is FS_EVERY_PHASE, an item is a whole row. */
#ifndef FS_KERNELS_FOURIER_FOURIER_H
#define FS_KERNELS_FOURIER_FOURIER_H

#include "kernels/kernel.h"
#include "kernels/exact/sums/accumulator.h"

enum { FS_LIMBS = 5, FS_FOURIER_GROUP = 8 };

/* A root of unity, in limbs: the real part, then the imaginary one. */
struct fs_root {
    double parts[2][FS_LIMBS];
};

struct fs_point {
    float parts[2][FS_LIMBS];
};

/* Root k of unity is coarse[k >> bits] times fine[the other bits]. */
struct fs_circle {
    const struct fs_root *coarse, *fine;
    int bits;
};

/* A transform is a first and a second pass. Only a convolution has the chirp's transform and the inverse one.
 * The first passes have even numbers. */
enum fs_fourier_phase {
    FS_CHIRP_FIRST,
    FS_CHIRP_SECOND,
    FS_DATA_FIRST,
    FS_DATA_SECOND,
    FS_BACK_FIRST,
    FS_BACK_SECOND,
    FS_FIND_PEAK,
    FS_EVERY_PHASE
};

struct fs_fourier {
    size_t length;
    bool inverse;
    int roots; /* results are divided by the length's square root this many times */
    enum fs_rounding rounding;
    enum fs_fourier_phase phase;

    size_t size, sides[2]; /* of the transforms that are really made, and of their passes' short ones */
    int length_bits;       /* the least with length <= 2^length_bits */
    const struct fs_root *twiddles[2]; /* the roots of unity of each side's order */
    struct fs_circle between, chirp;   /* those of the size's order, and of twice the length's */
    struct fs_root scale;              /* of the results, times 2^scale_bits */
    int scale_bits;
};

/* What a row's phases pass to each other: in in[1], or in the scratch if an item is a whole row. */
struct fs_fourier_work {
    uint64_t peak;            /* the bits of the largest magnitude */
    struct fs_point points[]; /* between two passes; then, of a convolution, the two spectra */
};

/* Sets the sizes from the length, and returns how many roots the tables hold. */
size_t fs_size_fourier(struct fs_fourier *f);
/* Fills the tables, which must outlive `f`, and sets the rest of it. */
void fs_prepare_fourier(struct fs_fourier *f, struct fs_root *tables);

FS_INLINE bool fs_is_convolution(const struct fs_fourier *f) { return f->size != f->length; }

FS_INLINE bool fs_has_phase(const struct fs_fourier *f, enum fs_fourier_phase phase) {
    return fs_is_convolution(f) || phase == FS_DATA_FIRST || phase == FS_DATA_SECOND;
}

/* In one row. */
FS_INLINE size_t fs_fourier_items(const struct fs_fourier *f, enum fs_fourier_phase phase) {
    return phase >= FS_FIND_PEAK ? 1 : fs_ceil_div(f->sides[!(phase % 2)], FS_FOURIER_GROUP);
}

FS_INLINE size_t fs_fourier_work_bytes(const struct fs_fourier *f) {
    return sizeof(struct fs_fourier_work) +
           (fs_is_convolution(f) ? 3 : 1) * f->size * sizeof(struct fs_point);
}

/* The scratch for an item's short transforms. */
FS_INLINE size_t fs_fourier_line_bytes(const struct fs_fourier *f) {
    return fs_max(f->sides[0], f->sides[1]) * FS_FOURIER_GROUP * sizeof(struct fs_root);
}

#endif
