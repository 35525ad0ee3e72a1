#include "base/elementary.h"

#include "base/bits.h"
#include "base/float_mode.h"
#include "fatsimd.h"

/* The high parts have 32 or 33 bits, so their products with a 20-bit integer are exact. */
static const double ln2_high = 0x1.62e42feep-1, ln2_low = 0x1.a39ef35793c76p-33;
static const double half_pi_high = 0x1.921fb544p+0, half_pi_low = 0x1.0b4611a626331p-34;

static double nearest_integer(double x) { return (x + 0x1.8p52) - 0x1.8p52; }
static double power_of_two(int exponent) { return fs_double_of_bits((uint64_t)(exponent + 1023) << 52); }

__attribute__((noinline)) double fs_exp(double x) {
    if (!(x < 710))
        return x + __builtin_inf();
    if (x < -746)
        return 0;
    double n = nearest_integer(x * 0x1.71547652b82fep+0);
    double r = (x - n * ln2_high) - n * ln2_low;
    double series = 1;
    for (int term = 14; term > 0; term--)
        series = 1 + series * r / term;
    int half = (int)n / 2;
    return series * power_of_two(half) * power_of_two((int)n - half);
}

__attribute__((noinline)) double fs_log(double x) {
    if (!(x > 0))
        return x == 0 ? -__builtin_inf() : __builtin_nan("");
    if (x == __builtin_inf())
        return x;
    int exponent = 0;
    if (x < 0x1p-1022) {
        x *= 0x1p54;
        exponent = -54;
    }
    const uint64_t bits = fs_bits_of_double(x);
    exponent += (int)(bits >> 52) - 1023;
    x = fs_double_of_bits((bits & ((UINT64_C(1) << 52) - 1)) | UINT64_C(1023) << 52);
    if (x > 0x1.6a09e667f3bcdp+0) {
        x /= 2;
        exponent++;
    }
    /* log x = 2 atanh s, and |s| < 0.172. */
    double s = (x - 1) / (x + 1), series = 0;
    for (int term = 23; term > 1; term -= 2)
        series = (series + 1.0 / term) * (s * s);
    return exponent * ln2_high + (2 * s + (2 * s * series + exponent * ln2_low));
}

void fs_sincos(double x, double *sine, double *cosine) {
    static const double inverse_steps[] = {1. / 2,   1. / 6,   1. / 12,  1. / 20,  1. / 30,  1. / 42,
                                           1. / 56,  1. / 72,  1. / 90,  1. / 110, 1. / 132, 1. / 156,
                                           1. / 182, 1. / 210, 1. / 240, 1. / 272}; /* 1 / (i (i + 1)) */
    if (!(x > -0x1p50 && x < 0x1p50)) {
        *sine = *cosine = __builtin_nan("");
        return;
    }
    double n = nearest_integer(x * 0x1.45f306dc9c883p-1);
    double r = (x - n * half_pi_high) - n * half_pi_low, square = r * r;
    double s = 1, c = 1;
    for (int i = 14; i >= 0; i -= 2) {
        c = 1 - c * (square * inverse_steps[i]);
        s = 1 - s * (square * inverse_steps[i + 1]);
    }
    s *= r;
    const double quadrants[] = {s, c, -s, -c};
    uint64_t quadrant = (uint64_t)(int64_t)n;
    *sine = quadrants[quadrant % 4];
    *cosine = quadrants[(quadrant + 1) % 4];
}

/* The volatile argument and result keep the call between the two changes of mode. */
static double in_standard_mode(double (*function)(double), volatile double x) {
    fs_float_mode caller = fs_float_mode_enter();
    volatile double result = function(x);
    fs_float_mode_set(caller);
    return result;
}

double fatsimd_exp(double x) { return in_standard_mode(fs_exp, x); }
double fatsimd_log(double x) { return in_standard_mode(fs_log, x); }
