/* The choices that define a mode's scaled integers. They depend on one line alone, never on the moduli. */
#include "kernels/exact/ozaki/ozaki.h"

enum {
    /* FS_FP64 keeps this many bits of a line's largest term, and of its typical one. */
    FP64_WIDTH = 55,
    FP64_TYPICAL_BITS = 52,
    /* Terms this many bits below a line's typical one are still whole, so few results are in doubt. */
    HEADROOM = 11
};

static int exponent_of(double x) {
    const int lift = x < 0x1p-1022 ? 64 : 0;
    return (int)(fs_bits_of_double(x * fs_ozaki_power(lift)) >> 52) - 1023 - lift;
}

static int larger(int a, int b) { return a > b ? a : b; }

struct fs_ozaki_line fs_ozaki_choose_unit(const struct fs_ozaki_line_summary *summary,
                                          enum fs_ozaki_mode mode) {
    if (summary->nan || summary->peak == __builtin_inf())
        return (struct fs_ozaki_line){.kind = summary->nan ? FS_HAS_NAN : FS_HAS_INFINITY};
    if (!summary->filled)
        return (struct fs_ozaki_line){0};
    const int top = exponent_of(summary->peak) + 1,
              typical = (int)(summary->exponents / summary->filled) - 1023;
    int unit = larger(exponent_of(summary->lowest_bit), top - FS_WIDEST_INTEGER);
    if (mode == FS_ROUNDED || mode == FS_SINGLE)
        unit = larger(unit, typical - (mode == FS_SINGLE ? 23 : 52) - HEADROOM);
    else if (mode == FS_FP64)
        unit = larger(unit, -larger(FP64_WIDTH - top, FP64_TYPICAL_BITS - 1 - typical));
    else if (fs_gives_integers(mode))
        unit = 0;
    return (struct fs_ozaki_line){.unit = (int16_t)unit, .width = (uint8_t)(top - unit)};
}

/* Rounding to coarse integers moved each term by half of their unit at most. The excess covers the rounding
 * to the line's own unit, which is 2^23 times finer if it changes anything. */
void fs_ozaki_set_norm(struct fs_ozaki_line *line, double squares, size_t terms) {
    const double coarse = __builtin_sqrt(squares) + 0.51 * __builtin_sqrt((double)terms);
    line->norm = (float)(coarse * fs_ozaki_peak(line) / (1 << FS_NORM_BITS) * 0x1.0001p0);
}

double fs_ozaki_scaled(const struct fs_ozaki_line *line, double term) {
    const double x = term * fs_ozaki_scale(line, 0) * fs_ozaki_scale(line, 1);
    const double shift = __builtin_copysign(0x1p52, x);
    return line->kind ? 0 : __builtin_fabs(x) < 0x1p52 ? x + shift - shift : x;
}

bool fs_ozaki_suffices(const struct fs_ozaki_line *a, const struct fs_ozaki_line *b, size_t terms,
                       double result) {
    const double error = fs_ozaki_error(a, b);
    if (!__builtin_isnormal(result))
        return !error;
    const uint64_t bits = fs_bits_of_double(__builtin_fabs(result));
    const double in_units = fs_double_of_bits(bits - ((uint64_t)(a->unit + b->unit) << 52));
    return in_units >= error * fs_ozaki_fp64_ratio(terms);
}
