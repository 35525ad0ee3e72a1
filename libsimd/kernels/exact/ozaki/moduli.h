/* The moduli of each substrate, and the constants of the Chinese remainder theorem for the first few. */
#ifndef FS_KERNELS_OZAKI_MODULI_H
#define FS_KERNELS_OZAKI_MODULI_H

#include <stddef.h>
#include <stdint.h>

enum fs_substrate { FS_ON_INT16, FS_ON_INT8, FS_ON_FP8, FS_SUBSTRATES };

/* A scaled integer is at most 2^88 and a line has at most 2^29 terms, so a sum takes 206 bits with its
 * sign, and the moduli's product fewer than 216. */
enum {
    FS_WIDEST_INTEGER = 88,
    FS_MAX_MODULI = 28,
    FS_LOW_BITS = 50, /* an integer is split as high 2^50 + low */
    FS_LIMB_BITS = 36,
    FS_MAX_LIMBS = 6
};

struct fs_moduli {
    size_t count, limbs;
    const int16_t *each;
    double high_weight[FS_MAX_MODULI]; /* 2^50 modulo each, centred */
    /* Wide numbers are sums of limbs, and limb i is a multiple of 2^(36 i) below 2^(36 (i + 1)). */
    double product[FS_MAX_LIMBS], rough_product;
    double basis[FS_MAX_LIMBS][FS_MAX_MODULI]; /* 1 modulo its own modulus, and 0 modulo the others */
};

/* The fewest moduli that tell apart all integers up to `bound` in magnitude. */
size_t fs_moduli_needed(enum fs_substrate substrate, double bound);
void fs_prepare_moduli(struct fs_moduli *moduli, enum fs_substrate substrate, size_t count);

/* x^-1 modulo m, for coprime x and m. */
int32_t fs_inverse_modulo(int32_t x, int32_t m);

#endif
