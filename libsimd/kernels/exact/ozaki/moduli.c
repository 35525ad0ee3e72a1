#include "kernels/exact/ozaki/moduli.h"

#include "base/sizes.h"

/* The largest pairwise coprime numbers that each unit can take. They are odd, so that a centred residue
 * has no ties, except that fp8 does better with squares: see e4m3.h. */
static const int16_t tables[FS_SUBSTRATES][FS_MAX_MODULI] = {
    [FS_ON_INT16] = {4095, 4093, 4091, 4087, 4079, 4073, 4063, 4061, 4057, 4051, 4049, 4037, 4033, 4031, 4027,
                     4021, 4019, 4013},
    [FS_ON_INT8] = {255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197,
                    193, 191, 181, 179, 173, 167, 163, 157, 151, 149, 139, 137, 131, 127},
    [FS_ON_FP8] = {1089, 1024, 961, 841, 625, 529, 511, 509, 503, 499, 491, 487,
                   481,  479,  467, 463, 461, 457, 449, 443, 439, 433, 431}};

/* The margin lets an approximate quotient find the right multiple of the moduli's product. */
size_t fs_moduli_needed(enum fs_substrate substrate, double bound) {
    size_t count = 1;
    for (double product = tables[substrate][0]; product < bound * (2 + 0x1p-10);)
        product *= tables[substrate][count++];
    return count;
}

int32_t fs_inverse_modulo(int32_t x, int32_t m) {
    int32_t remainders[2] = {m, x % m}, factors[2] = {0, 1};
    while (remainders[1]) {
        const int32_t quotient = remainders[0] / remainders[1];
        const int32_t remainder = remainders[0] - quotient * remainders[1],
                      factor = factors[0] - quotient * factors[1];
        remainders[0] = remainders[1], remainders[1] = remainder;
        factors[0] = factors[1], factors[1] = factor;
    }
    return (factors[0] + m) % m;
}

static void multiply(uint64_t limbs[FS_MAX_LIMBS], int32_t factor) {
    uint64_t carry = 0;
    for (int i = 0; i < FS_MAX_LIMBS; i++) {
        carry += limbs[i] * (uint64_t)factor;
        limbs[i] = carry & ((UINT64_C(1) << FS_LIMB_BITS) - 1);
        carry >>= FS_LIMB_BITS;
    }
}

static double in_place(uint64_t limb, size_t index) {
    static const double places[FS_MAX_LIMBS] = {1, 0x1p36, 0x1p72, 0x1p108, 0x1p144, 0x1p180};
    return (double)(int64_t)limb * places[index];
}

void fs_prepare_moduli(struct fs_moduli *moduli, enum fs_substrate substrate, size_t count) {
    const int16_t *each = tables[substrate];
    *moduli = (struct fs_moduli){.count = count, .each = each};
    uint64_t product[FS_MAX_LIMBS] = {1};
    for (size_t i = 0; i < count; i++) {
        const int32_t m = each[i], weight = (int32_t)((INT64_C(1) << FS_LOW_BITS) % m);
        moduli->high_weight[i] = weight > m / 2 ? weight - m : weight;
        multiply(product, m);

        uint64_t others[FS_MAX_LIMBS] = {1};
        int32_t residue = 1;
        for (size_t j = 0; j < count; j++)
            if (j != i) {
                multiply(others, each[j]);
                residue = residue * each[j] % m;
            }
        multiply(others, fs_inverse_modulo(residue, m));
        for (size_t limb = 0; limb < FS_MAX_LIMBS; limb++)
            moduli->basis[limb][i] = in_place(others[limb], limb);
    }
    for (size_t limb = 0; limb < FS_MAX_LIMBS; limb++) {
        moduli->rough_product += moduli->product[limb] = in_place(product[limb], limb);
        if (product[limb])
            moduli->limbs = limb + 1;
    }
}
