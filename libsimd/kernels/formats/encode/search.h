/* The formats whose scales are searched for. A sub-block stands for  step * value + base.
 *
 * 1. Each sub-block tries a range of steps. Rounding to one gives values, least squares gives the step and
 *    base that suit those values, and the best pair is kept.
 * 2. The largest step and base of a block set its scale and minimum.
 * 3. Each sub-block tries the integer subscales and subminimums around its pair, and is rounded to the best.
 *
 * Lanes are trials, so every sum runs in order. Four floats are a register of every baseline. */
#ifndef FS_KERNELS_ENCODE_SEARCH_H
#define FS_KERNELS_ENCODE_SEARCH_H

#include "kernels/formats/encode/round.h"

enum { TRIALS = 4, MAX_SUBS = 16, LARGEST_SUB = 32, CELLS = 512 };
typedef float trials __attribute__((vector_size(TRIALS * sizeof(float))));
typedef int32_t trial_ints __attribute__((vector_size(TRIALS * sizeof(int32_t))));

FS_INLINE trials splat(float x) { return (trials){x, x, x, x}; }

FS_INLINE trials either(trial_ints mask, trials yes, trials no) {
    return (trials)((mask & (trial_ints)yes) | (~mask & (trial_ints)no));
}

/* NaN becomes `low`, so the result can always be converted to an integer. */
FS_INLINE trials clamp(trials x, float low, float high) {
    x = either(x > low, x, splat(low));
    return either(x < high, x, splat(high));
}

FS_INLINE trials nearest_whole(trials x, int low, int high) {
    return clamp(x, (float)low, (float)high) + 0x1.8p23f - 0x1.8p23f;
}

/* For an ascending table, the nearest entry in each half unit of int8's range: midpoints are halves. */
struct cells {
    uint8_t codes[CELLS];
    float values[CELLS];
};

FS_INLINE void fill_cells(const struct fs_format *f, struct cells *cells) {
    for (int cell = 0, code = 0; cell < CELLS; cell++) {
        code += code < last_code(f) && cell - CELLS / 2 >= f->table[code] + f->table[code + 1];
        cells->codes[cell] = (uint8_t)code;
        cells->values[cell] = f->table[code];
    }
}

FS_INLINE trial_ints cell_of(trials x) {
    return __builtin_convertvector(clamp(x * 2 + CELLS / 2, 0, CELLS - 1), trial_ints);
}

FS_INLINE trials nearest_value(const struct fs_format *f, const struct cells *cells, trials x) {
    if (!f->table)
        return nearest_whole(x, -f->offset, last_code(f) - f->offset);
    trial_ints at = cell_of(x);
    return (trials){cells->values[at[0]], cells->values[at[1]], cells->values[at[2]], cells->values[at[3]]};
}

/* A sub-block's numbers x, and how much the error of each counts. */
struct sub {
    float x[LARGEST_SUB], w[LARGEST_SUB];
    float sum_w, sum_wx;
};

/* Unweighted least squares would clip outliers freely, so large numbers get a little more weight. */
FS_INLINE void weigh(const struct fs_format *f, const fs_f32 *x, struct sub *sub) {
    const float limit = 0x1p28f; /* no format reaches further, and no sum below overflows */
    float squares = 0;
    for (size_t i = 0; i < fs_sub_size(f); i++) {
        sub->x[i] = x[i] > limit ? limit : x[i] < -limit ? -limit : x[i];
        squares += sub->x[i] * sub->x[i];
    }
    const float emphasis = inverse_of(squares / (float)fs_sub_size(f)) * 0.25f;
    sub->sum_w = sub->sum_wx = 0;
    for (size_t i = 0; i < fs_sub_size(f); i++) {
        sub->w[i] = 1 + sub->x[i] * sub->x[i] * emphasis;
        sub->sum_w += sub->w[i];
        sub->sum_wx += sub->w[i] * sub->x[i];
    }
}

struct grids {
    trials step, base;
};

/* Weighted sums over the values v that a sub-block rounds to. */
struct moments {
    trials v, vv, vx;
};

FS_INLINE struct moments round_to(const struct fs_format *f, const struct cells *cells, const struct sub *sub,
                                  struct grids grids) {
    const trials inverse = 1 / grids.step;
    struct moments m = {{0}, {0}, {0}};
    for (size_t i = 0; i < fs_sub_size(f); i++) {
        trials v =
            nearest_value(f, cells, (f->minimum ? sub->x[i] - grids.base : splat(sub->x[i])) * inverse);
        trials wv = sub->w[i] * v;
        m.v += wv;
        m.vv += wv * v;
        m.vx += wv * sub->x[i];
    }
    return m;
}

/* The weighted squared error, less the sum of w x x, which all trials share. */
FS_INLINE trials error_of(const struct sub *sub, struct moments m, struct grids g) {
    return g.step * (g.step * m.vv + 2 * (g.base * m.v - m.vx)) +
           g.base * (g.base * sub->sum_w - 2 * sub->sum_wx);
}

/* The base stays 0 where it would be positive, which cannot be stored, or where the values barely vary. */
FS_INLINE struct grids least_squares(const struct fs_format *f, const struct sub *sub, struct moments m) {
    const struct grids through_zero = {m.vx / m.vv, {0}};
    if (!f->minimum)
        return through_zero;
    trials spread = sub->sum_w * m.vv - m.v * m.v;
    trials step = (sub->sum_w * m.vx - sub->sum_wx * m.v) / spread;
    trials base = (sub->sum_wx - step * m.v) / sub->sum_w;
    trial_ints usable = (base < 0) & (spread > m.v * m.v * 0x1p-12f);
    return (struct grids){either(usable, step, through_zero.step), either(usable, base, through_zero.base)};
}

/* The first trial with the least error. NaN, from a trial whose values are all 0, never wins. */
FS_INLINE int best_trial(trials errors) {
    int best = 0;
    for (int i = 1; i < TRIALS; i++)
        best = errors[i] < errors[best] ? i : best;
    return best;
}

struct fit {
    float step, base;
};

/* The rounds of trials. A format with only eight values has few ways to round a sub-block, and needs
 * fewer. */
FS_INLINE int rounds_of(const struct fs_format *f) { return !f->minimum && last_code(f) < 8 ? 2 : 4; }

/* The trials put the extremes a little inside or outside the ends of the grid. */
FS_INLINE struct grids first_guesses(const struct fs_format *f, struct extremes e, int round) {
    const trials lane = {0, 1, 2, 3};
    if (f->minimum) {
        const float low = e.low < 0 ? e.low : 0, apart = 0.25f; /* steps */
        const trials below = (lane - 1.5f) * apart, above = splat(((float)round - 1.5f) * apart);
        const trials step = (e.high - low) / ((float)f->peak + below + above);
        return (struct grids){step, low + below * step};
    }
    /* A step may have either sign, so the farthest number goes to the longer, negative end. A table's ends
     * differ in their spacing too, so its last lane tries the other. */
    const float longer = (float)-f->peak;
    const trials end = {longer, longer, longer, f->table ? f->table[last_code(f)] : longer};
    const trials place = (TRIALS * (float)round + lane) / (float)(TRIALS * rounds_of(f) - 1);
    const float least = 0.82f, most = f->table ? 1.12f : 1 + 0.6f / (float)f->peak;
    return (struct grids){e.farthest / (end * (least + (most - least) * place)), {0}};
}

FS_INLINE struct fit fit_sub(const struct fs_format *f, const struct cells *cells, const struct sub *sub) {
    const struct extremes e = extremes_of(sub->x, fs_sub_size(f));
    /* All values 0: the fit of a sub-block that is constant and not positive. */
    struct grids best = {{0}, splat(f->minimum && e.high < 0 ? e.high : 0)};
    trials least = error_of(sub, (struct moments){{0}, {0}, {0}}, best);
    for (int round = 0; round <= rounds_of(f); round++) { /* the last one refines each lane's best */
        struct moments m = round_to(f, cells, sub, round < rounds_of(f) ? first_guesses(f, e, round) : best);
        struct grids fitted = least_squares(f, sub, m);
        trials error = error_of(sub, m, fitted);
        trial_ints better = error < least;
        best = (struct grids){either(better, fitted.step, best.step), either(better, fitted.base, best.base)};
        least = either(better, error, least);
    }
    const int lane = best_trial(least);
    return (struct fit){best.step[lane], best.base[lane]};
}

/* Saturates. A super-block's scale is rounded away from zero, so that the largest subscale still fits when
 * the result is a coarse subnormal. */
FS_INLINE uint16_t to_scale(const struct fs_format *f, float x) {
    const float magnitude = __builtin_fabsf(x) < 65504 ? __builtin_fabsf(x) : 65504;
    const uint16_t half = to_f16(magnitude);
    return (uint16_t)((half + (f->sub && from_f16(half) < magnitude)) | (x < 0) << 15);
}

FS_INLINE int last_subscale(const struct fs_format *f) {
    return f->sub_offset ? f->sub_offset - 1 : (1 << (f->sub_bits + f->sub_high_bits)) - 1;
}

FS_INLINE void choose_scales(const struct fs_format *f, const struct fit *fits, struct fs_block *block) {
    float step = 0, base = 0;
    for (size_t i = 0; i < fs_subs(f); i++) {
        step = __builtin_fabsf(fits[i].step) > __builtin_fabsf(step) ? fits[i].step : step;
        base = fits[i].base < base ? fits[i].base : base;
    }
    const int farthest = !f->sub ? 1 : f->sub_offset ? -f->sub_offset : last_subscale(f);
    block->scale = to_scale(f, step / (float)farthest);
    block->minimum = to_scale(f, -base / (float)farthest);
}

/* Writes the sub codes of sub-block `index`, and returns the step and base that they stand for. */
FS_INLINE struct fit choose_sub_codes(const struct fs_format *f, const struct cells *cells,
                                      const struct sub *sub, struct fit fit, struct fs_block *block,
                                      size_t index) {
    const float scale = from_f16(block->scale), minimum = from_f16(block->minimum);
    const trials around = f->minimum ? (trials){-0.5f, -0.5f, 0.5f, 0.5f} : (trials){0, -1, 1, 2};
    const trials subscales =
        nearest_whole(fit.step * inverse_of(scale) + around, -f->sub_offset, last_subscale(f));
    const trials subminimums = nearest_whole(
        (trials){-0.5f, 0.5f, -0.5f, 0.5f} - fit.base * inverse_of(minimum), 0, last_subscale(f));
    const struct grids grids = {scale * subscales, -minimum * subminimums};
    const int lane = best_trial(error_of(sub, round_to(f, cells, sub, grids), grids));
    block->sub_codes[index] = (uint8_t)((int)subscales[lane] + f->sub_offset);
    if (f->minimum)
        block->sub_codes[fs_subs(f) + index] = (uint8_t)subminimums[lane];
    return (struct fit){grids.step[lane], grids.base[lane]};
}

FS_INLINE void choose_codes(const struct fs_format *f, const struct cells *cells, const struct sub *sub,
                            struct fit fit, uint8_t *codes) {
    const float inverse = inverse_of(fit.step);
    for (size_t i = 0; i < fs_sub_size(f); i += TRIALS) {
        trials x;
        memcpy(&x, sub->x + i, sizeof x);
        x = (x - fit.base) * inverse;
        trial_ints found =
            f->table ? cell_of(x) : __builtin_convertvector(nearest_value(f, cells, x), trial_ints);
        for (size_t lane = 0; lane < TRIALS; lane++)
            codes[i + lane] = f->table ? cells->codes[found[lane]] : (uint8_t)(found[lane] + f->offset);
    }
}

FS_INLINE void search(const struct fs_format *f, const struct cells *cells, const fs_f32 *x,
                      struct fs_block *block) {
    struct sub subs[MAX_SUBS];
    struct fit fits[MAX_SUBS];
    for (size_t i = 0; i < fs_subs(f); i++) {
        weigh(f, x + i * fs_sub_size(f), &subs[i]);
        fits[i] = fit_sub(f, cells, &subs[i]);
    }
    choose_scales(f, fits, block);
    for (size_t i = 0; i < fs_subs(f); i++) {
        struct fit stored = f->sub ? choose_sub_codes(f, cells, &subs[i], fits[i], block, i)
                                   : (struct fit){from_f16(block->scale), 0};
        choose_codes(f, cells, &subs[i], stored, block->codes + i * fs_sub_size(f));
    }
}

#endif
