/* The 8-bit float E4M3 (finite form: no infinity, and 0x7f is NaN), and how a residue is cut into it.
 *
 * Its four significant bits hold every integer up to 16. A residue takes two such digits, h s + l.
 * If the modulus is s^2, the term h h' vanishes, which leaves h l', l h' and l l'. Otherwise s is 16 and
 * Karatsuba's h h', l l' and (h + l)(h' + l') serve; h is rounded away from zero, so that h + l fits. */
#ifndef FS_KERNELS_OZAKI_E4M3_H
#define FS_KERNELS_OZAKI_E4M3_H

#include <stdbool.h>
#include <stdint.h>

enum { FS_FP8_PRODUCTS = 3 };

/* For integers up to 16 in magnitude. */
static inline uint8_t fs_e4m3_encode(int integer) {
    const int magnitude = integer < 0 ? -integer : integer;
    if (!magnitude)
        return 0;
    const int exponent = 31 - __builtin_clz((unsigned)magnitude);
    return (uint8_t)((integer < 0) << 7 | (exponent + 7) << 3 | (magnitude << 3 >> exponent & 7));
}

static inline float fs_e4m3_decode(uint8_t code) {
    const int exponent = code >> 3 & 15, fraction = code & 7;
    if ((code & 0x7f) == 0x7f)
        return __builtin_nanf("");
    const float magnitude = (float)(exponent ? (8 + fraction) << (exponent - 1) : fraction) * 0x1p-9f;
    return code >> 7 ? -magnitude : magnitude;
}

struct fs_fp8_recipe {
    int base;
    bool square;
    int weights[FS_FP8_PRODUCTS]; /* what each product counts in the residues' product */
};

static inline struct fs_fp8_recipe fs_fp8_recipe_for(int modulus) {
    for (int s = 23; s <= 33; s++)
        if (s * s == modulus)
            return (struct fs_fp8_recipe){s, true, {s, s, 1}};
    return (struct fs_fp8_recipe){16, false, {256 - 16, 1 - 16, 16}};
}

/* The fp8 digits that a centred residue of A, or of B, contributes to each product. */
static inline void fs_fp8_cut(const struct fs_fp8_recipe *recipe, int residue, bool of_b,
                              uint8_t codes[FS_FP8_PRODUCTS]) {
    const int nudge = recipe->square ? recipe->base / 2 : recipe->base - 1;
    const int high = (residue < 0 ? residue - nudge : residue + nudge) / recipe->base,
              low = residue - high * recipe->base;
    const bool crossed = recipe->square && of_b;
    codes[0] = fs_e4m3_encode(crossed ? low : high);
    codes[1] = fs_e4m3_encode(crossed ? high : low);
    codes[2] = fs_e4m3_encode(recipe->square ? low : high + low);
}

#endif
