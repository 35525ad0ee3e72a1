/* Terms and wide sums, in integers alone: no device can round or flush them its own way, and a card with
 * few float64 units loses nothing. kernels.py puts the constants before this. */
#define UNROLLED _Pragma("unroll")

FUNCTION int larger(int a, int b) { return a > b ? a : b; }
FUNCTION int smaller(int a, int b) { return a < b ? a : b; }

/* x 2^shift modulo 2^64, rounded down, for any shift. */
FUNCTION uint64_t shifted(uint64_t x, int shift) {
    return shift >= 64 || shift <= -64 ? 0 : shift >= 0 ? x << shift : x >> -shift;
}

/* x / 2^drop, rounded to even, for drop > 0. */
FUNCTION uint64_t shift_to_even(uint64_t x, int drop) {
    const uint64_t kept = shifted(x, -drop), rest = shifted(x, 64 - drop);
    return kept + ((rest | (kept & 1)) > (uint64_t)1 << 63);
}

/* ---- Operands: the rows of A, or the columns of B, of all matrices in a batch ---- */

struct operand {
    GLOBAL const uint8_t *data;
    GLOBAL const int64_t *starts; /* of each line, in bytes */
    int64_t stride;
    int32_t type, lines, terms; /* the lines of one matrix */
};

#define OPERAND(x)                                                                                           \
    GLOBAL const uint8_t *RESTRICT x##_data, GLOBAL const int64_t *RESTRICT x##_starts, int64_t x##_stride,  \
        int32_t x##_type, int32_t x##_lines, int32_t x##_terms
#define AS_STRUCT(x) {x##_data, x##_starts, x##_stride, x##_type, x##_lines, x##_terms}

#define LOAD_RUN(element)                                                                                    \
    UNROLLED                                                                                                 \
        for (int i = 0; i < RUN; i++) {                                                                      \
            raw[i] = term + i * step < end ? *(GLOBAL const element *)(x.data + at + i * jump) : 0;          \
        }

/* Loads RUN terms that are `step` apart, with all loads in flight together. `step` must be even. Terms beyond
 * the line's end, and those of line -1, are zero. A complex product is read as a real one, as in
 * libsimd/kernels/exact/ozaki/operand.h. */
FUNCTION void fetch(struct operand x, int32_t line, int32_t term, int step, uint64_t *raw) {
    const int size = x.type & BYTES, pairs = (x.type & IN_PAIRS) != 0;
    const int imaginary = pairs & (term ^ (x.type & ROTATED ? line : 0));
    const int32_t end = line < 0 || (imaginary && !(x.type & COMPLEX)) ? 0 : x.terms;
    const int64_t at = x.starts[larger(line, 0)] + (term >> pairs) * x.stride + imaginary * size;
    const int64_t jump = (step >> pairs) * x.stride;
    if (size == 8) {
        LOAD_RUN(uint64_t)
    } else if (size == 4) {
        LOAD_RUN(uint32_t)
    } else if (size == 2) {
        LOAD_RUN(uint16_t)
    } else {
        LOAD_RUN(uint8_t)
    }
    if (x.type & ROTATED && end && imaginary & term) {
        UNROLLED
            for (int i = 0; i < RUN; i++) {
                raw[i] ^= (uint64_t)1 << (8 * size - 1);
            }
    }
}

enum { NOT_FINITE = 1 << 12 }; /* as an exponent. The mantissa of an infinity is 0 */

struct term {
    uint64_t mantissa;
    int exponent, negative;
};

FUNCTION struct term in_whole_units(struct term x, int unit) {
    if (x.exponent < unit) {
        x.mantissa = shift_to_even(x.mantissa, unit - x.exponent);
        x.exponent = unit;
    }
    return x;
}

FUNCTION struct term unpack(uint64_t raw, int32_t type) {
    const int bits = 8 * (type & BYTES);
    struct term x = {raw, 0, type & SIGNED && raw >> (bits - 1)};
    if (!(type & FLOATING)) {
        x.mantissa = x.negative ? (0 - raw) << (64 - bits) >> (64 - bits) : raw;
        return type & AS_DOUBLES ? in_whole_units(x, 11 - leading_zeros64(x.mantissa)) : x;
    }
    const int fraction = bits == 64 ? 52 : 23, ones = bits == 64 ? 2047 : 255;
    const int biased = (int)(raw >> fraction) & ones;
    const uint64_t hidden = (uint64_t)1 << fraction;
    x.mantissa = (raw & (hidden - 1)) | (biased && biased != ones ? hidden : 0);
    x.exponent = biased == ones ? NOT_FINITE : larger(biased, 1) - ones / 2 - fraction;
    return x;
}

/* As struct fs_ozaki_line. */
struct line {
    uint64_t squares; /* a bound on their sum, in units of 2^(width - NORM_BITS) squared */
    int32_t lost, unit, width, kind;
};

enum { FINITE, HAS_INFINITY, HAS_NAN = 3 };

/* A row of moduli.py's table. */
struct __attribute__((aligned(16))) modulus {
    int32_t value, reciprocal, share, base;
    int32_t basis[LIMBS], base_reciprocal;
    uint32_t fractions[PIECES];
};

/* x y / 2^32, rounded to nearest: one instruction. */
FUNCTION int32_t rounded_high(int32_t x, int32_t y) {
    return (int32_t)(((int64_t)x * y + ((int64_t)1 << 31)) >> 32);
}

/* ---- 256 bits in two's complement. No index is variable, so they stay in registers. ---- */

struct wide {
    uint64_t words[4];
};

FUNCTION struct wide widened(uint64_t x, int shift) {
    struct wide result;
    UNROLLED
        for (int i = 0; i < 4; i++) {
            result.words[i] = shifted(x, shift - 64 * i);
        }
    return result;
}

FUNCTION struct wide added(struct wide x, struct wide y, int subtracts) {
    uint64_t carry = subtracts;
    UNROLLED
        for (int i = 0; i < 4; i++) {
            const uint64_t partial = x.words[i] + (subtracts ? ~y.words[i] : y.words[i]),
                           sum = partial + carry;
            carry = partial < x.words[i] || sum < partial;
            x.words[i] = sum;
        }
    return x;
}

FUNCTION uint64_t infinity_bits(int single) { return single ? 0x7f800000 : (uint64_t)0x7ff << 52; }
FUNCTION uint64_t nan_bits(int single) { return single ? 0x7fc00000 : (uint64_t)0xfff << 51; }
FUNCTION uint64_t sign_bit(int negative, int single) { return (uint64_t)negative << (single ? 31 : 63); }

/* The bits of the double, or float, that is nearest to x 2^exponent. */
FUNCTION uint64_t nearest(struct wide x, int exponent, int single) {
    const int negative = (int)(x.words[3] >> 63);
    x = added(widened(0, 0), x, negative);
    uint64_t high = x.words[0], low = 0, rest = 0;
    int top = exponent + 63;
    UNROLLED
        for (int i = 1; i < 4; i++) {
            if (i == 1 ? x.words[1] | x.words[2] | x.words[3] : x.words[i] | x.words[3]) {
                rest |= low;
                low = high;
                high = x.words[i];
                top += 64;
            }
        }
    if (!high)
        return 0;
    const int zeros = leading_zeros64(high), precision = single ? 24 : 53, least = single ? -126 : -1022;
    const uint64_t leading = high << zeros | shifted(low, zeros - 64) | ((low << zeros | rest) != 0);
    top -= zeros;
    /* A carry out of the mantissa raises the exponent, up to infinity's. */
    const uint64_t bits = ((uint64_t)larger(top - least, 0) << (precision - 1)) +
                          shift_to_even(leading, 64 - precision + larger(least - top, 0));
    return sign_bit(negative, single) | (top > 1 - least ? infinity_bits(single) : bits);
}
