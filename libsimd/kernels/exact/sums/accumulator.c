/* The long accumulator's carries and its rounding: fs_carry, fs_merge, fs_round and fs_round_root. */
#include "kernels/exact/sums/accumulator.h"

#include "kernels/kernel.h"

#define DIGIT (INT64_C(1) << 32)

/* A term spans five digits, and its carries stay within one more. */
static size_t first_digit(const struct fs_accumulator *sum) {
    return sum->used ? 4 * (size_t)__builtin_ctzll(sum->used) : 0;
}

static size_t end_digit(const struct fs_accumulator *sum) {
    return sum->used ? fs_min(4 * (63 - (size_t)__builtin_clzll(sum->used)) + 10, FS_DIGITS) : 0;
}

/* Every digit but the last becomes less than 2^32 in magnitude, and keeps its sign. */
void fs_carry(struct fs_accumulator *sum) {
    for (size_t i = first_digit(sum), end = end_digit(sum); i + 1 < end; i++) {
        sum->digits[i + 1] += sum->digits[i] / DIGIT;
        sum->digits[i] %= DIGIT;
    }
    sum->terms = 1;
}

void fs_accumulate_products(struct fs_accumulator *sum, const void *x, ptrdiff_t x_step, const void *y,
                            ptrdiff_t y_step, size_t count) {
    for (ptrdiff_t i = 0; i < (ptrdiff_t)count; i++)
        fs_accumulate_product(sum, *(const fs_f64 *)((const uint8_t *)x + i * x_step),
                              *(const fs_f64 *)((const uint8_t *)y + i * y_step));
}

void fs_merge(struct fs_accumulator *sum, const struct fs_accumulator *other) {
    for (size_t i = first_digit(other), end = end_digit(other); i < end; i++)
        sum->digits[i] += other->digits[i];
    sum->used |= other->used;
    sum->saw |= other->saw;
    if ((sum->terms += other->terms) >= FS_TERMS_PER_CARRY)
        fs_carry(sum);
}

/* ---- Rounding ---- */

static int leading_zeros(fs_u128 x) {
    return x >> 64 ? __builtin_clzll((uint64_t)(x >> 64)) : 64 + __builtin_clzll((uint64_t)x);
}

/* x / 2^shift, with the last bit set if any was lost. */
static fs_u128 shift_to_odd(fs_u128 x, int shift) { return x >> shift | (x >> shift << shift != x); }

static double power_of_two(int exponent) {
    return fs_double_of_bits(exponent < -1022 ? UINT64_C(1) << (exponent + 1074)
                                              : (uint64_t)(exponent + 1023) << 52);
}

double fs_round_scaled(fs_u128 magnitude, int exponent, bool negative, bool narrow) {
    const int precision = narrow ? 24 : 53, least = narrow ? -149 : -1074, overflow = narrow ? 128 : 1024;
    const double sign = negative ? -1 : 1;
    if (!magnitude)
        return sign * 0;
    const int zeros = leading_zeros(magnitude), top = exponent + 128 - zeros; /* the value is below 2^top */
    if (top < least || top > overflow)
        return sign * (top < least ? 0 : __builtin_inf());
    const int last = top - precision > least ? top - precision : least;
    const uint64_t guarded = (uint64_t)shift_to_odd(magnitude << zeros, 126 - (top - last));
    const int64_t rounded = (int64_t)((guarded + 1 + (guarded >> 2 & 1)) >> 2);
    const double result = sign * (double)rounded * power_of_two(last);
    return narrow ? (float)result : result; /* rounding up may still overflow */
}

/* The first 128 bits of a finite sum, the last of them set if more follow. */
struct leading {
    fs_u128 bits;
    int exponent;
    bool negative;
};

/* Writes the digits of the sum times `sign` in two's complement, and returns the last carry. */
static int64_t settle(const struct fs_accumulator *sum, int64_t sign, uint32_t *digits) {
    int64_t carry = 0;
    for (size_t i = first_digit(sum), end = end_digit(sum); i < end; i++) {
        carry += sign * sum->digits[i];
        digits[i] = (uint32_t)carry;
        carry >>= 32;
    }
    return carry;
}

static struct leading leading_bits(const struct fs_accumulator *sum) {
    uint32_t digits[FS_DIGITS];
    struct leading found = {.negative = settle(sum, 1, digits) < 0};
    if (found.negative)
        settle(sum, -1, digits);
    const size_t first = first_digit(sum);
    size_t next = end_digit(sum);
    while (next > first && !(found.bits >> 96))
        found.bits = found.bits << 32 | digits[--next];
    found.exponent = 32 * (int)next + FS_LOWEST_BIT;
    if (!found.bits)
        return found;
    const int zeros = leading_zeros(found.bits);
    found.bits <<= zeros;
    found.exponent -= zeros;
    if (next > first) {
        const uint64_t split = (uint64_t)digits[--next] << zeros;
        found.bits |= split >> 32 | ((uint32_t)split != 0);
    }
    while (next > first)
        found.bits |= digits[--next] != 0;
    return found;
}

static bool is_finite(const struct fs_accumulator *sum) {
    return !(sum->saw & (FS_SAW_NAN | FS_SAW_PLUS_INF | FS_SAW_MINUS_INF));
}

static double rounded(const struct fs_accumulator *sum, bool narrow) {
    if (sum->saw & FS_SAW_NAN || (sum->saw & FS_SAW_PLUS_INF && sum->saw & FS_SAW_MINUS_INF))
        return __builtin_nan("");
    if (!is_finite(sum))
        return sum->saw & FS_SAW_PLUS_INF ? __builtin_inf() : -__builtin_inf();
    const struct leading x = leading_bits(sum);
    return fs_round_scaled(x.bits, x.exponent, x.negative || sum->saw == FS_SAW_MINUS_ZERO, narrow);
}

static void write_one(double x, enum fs_rounding rounding, void *out) {
    if (rounding == FS_TO_F32)
        *(fs_f32 *)out = (float)x;
    else
        *(fs_f64 *)out = x;
}

void fs_round(const struct fs_accumulator *sum, enum fs_rounding rounding, void *out) {
    const double high = rounded(sum, rounding == FS_TO_F32);
    write_one(high, rounding, out);
    if (rounding == FS_TO_DOUBLE_DOUBLE) {
        struct fs_accumulator remainder = *sum;
        fs_accumulate(&remainder, -high);
        ((fs_f64 *)out)[1] = is_finite(&remainder) ? rounded(&remainder, false) : 0;
    }
}

/* The integer root of the first 112 bits has 56, and is exact only if it leaves no remainder. */
void fs_round_root(const struct fs_accumulator *sum, enum fs_rounding rounding, void *out) {
    const struct leading x = leading_bits(sum);
    if (!is_finite(sum) || !x.bits) {
        fs_round(sum, rounding, out);
        return;
    }
    const int shift = 16 + (x.exponent & 1);
    const fs_u128 square = x.bits >> shift;
    uint64_t root = (uint64_t)(int64_t)__builtin_sqrt((double)(int64_t)(square >> 50) * 0x1p50);
    while ((fs_u128)root * root > square)
        root--;
    while ((fs_u128)(root + 1) * (root + 1) <= square)
        root++;
    root |= (fs_u128)root * root << shift != x.bits;
    write_one(fs_round_scaled(root, (x.exponent + shift) / 2, false, rounding == FS_TO_F32), rounding, out);
}
