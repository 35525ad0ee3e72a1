/* A row is scaled so that no sum exceeds 1, transformed in limbs, and rounded once. The only error is from
 * truncating products, some 60 bits below float64's last. Exchanging real and imaginary parts, before and
 * after, gives the inverse. With Bluestein's j k = (j j + k k - (k - j)^2) / 2, any length is a
 * convolution. */
#include "kernels/exact/fourier/fourier.h"

#include "kernels/exact/fourier/limbs.h"

#include "kernels/exact/fourier/butterflies.h"

/* Point j of the short transform `line` is number j lines + line of the long one. */
struct pass {
    const struct fs_fourier *f;
    enum fs_fourier_phase phase;
    size_t length, lines;
    size_t line[DOUBLES]; /* spare lanes repeat the last one */
    const fs_f64 *in;
    void *out;
    struct fs_point *between, *chirp_spectrum, *spectrum;
    bool finite;
    int exponent; /* a limb value of 1 stands for 2 to this power */
};

/* ---- Moving points ---- */

KERNEL void load_points(const struct pass *p, struct number *x, const struct fs_point *points) {
    EACH_LIMB(part, limb) {
        vf_half limbs = {0};
        UNROLLED (lane, DOUBLES)
            limbs[lane] = points[p->line[lane]].parts[part][limb];
        x->parts[part][limb] = vd_load_f32(&limbs);
    }
}

/* The numbers' carries must have been propagated. */
KERNEL void store_points(const struct pass *p, const struct number *x, struct fs_point *points, size_t step) {
    float limbs[2][FS_LIMBS][DOUBLES];
    EACH_LIMB(part, limb) { vd_store_f32(limbs[part][limb], x->parts[part][limb]); }
    for (int lane = 0; lane < DOUBLES; lane++)
        EACH_LIMB(part, limb) { points[p->line[lane] * step].parts[part][limb] = limbs[part][limb][lane]; }
}

/* Multiplies each lane by its own root of unity. */
KERNEL void twiddle(struct number *x, const struct fs_circle *circle, const size_t *powers) {
    for (int fine = 0; fine < 2; fine++) {
        const struct fs_root *roots[DOUBLES];
        UNROLLED (lane, DOUBLES)
            roots[lane] = fine ? circle->fine + (powers[lane] & (((size_t)1 << circle->bits) - 1))
                               : circle->coarse + (powers[lane] >> circle->bits);
        struct number y;
        EACH_LIMB(part, limb) {
            vd limbs = {0};
            UNROLLED (lane, DOUBLES)
                limbs[lane] = roots[lane]->parts[part][limb];
            y.parts[part][limb] = limbs;
        }
        multiply(x, &y);
    }
}

/* In a chirp, indices beyond the length stand for negative ones. */
INLINE size_t distance_from_start(const struct fs_fourier *f, size_t at) { return fs_min(at, f->size - at); }

KERNEL void turn_by_chirp(const struct pass *p, struct number *x, size_t point) {
    size_t powers[DOUBLES];
    for (int lane = 0; lane < DOUBLES; lane++) {
        const size_t at = distance_from_start(p->f, point * p->lines + p->line[lane]);
        powers[lane] = at * at % (2 * p->f->length);
    }
    twiddle(x, &p->f->chirp, powers);
}

/* ---- In and out ---- */

/* One of two factors, since one double may not hold their product. */
INLINE double half_power(int exponent, int factor) {
    return fs_double_of_bits((uint64_t)((factor ? exponent - exponent / 2 : exponent / 2) + 1023) << 52);
}

KERNEL void read_points(const struct pass *p, struct number *x, size_t point) {
    const struct fs_fourier *f = p->f;
    for (size_t part = 0; part < 2; part++) {
        vd values = {0};
        UNROLLED (lane, DOUBLES) {
            const size_t at = point * p->lines + p->line[lane];
            values[lane] = at < f->length && p->finite ? p->in[2 * at + (part ^ f->inverse)] : 0;
        }
        split_into_limbs(x->parts[part], values * half_power(-p->exponent, 0) * half_power(-p->exponent, 1));
    }
    if (fs_is_convolution(f) && point * p->lines < f->length)
        turn_by_chirp(p, x, point);
}

/* The chirp's conjugate, over 2^(length_bits + 1). */
KERNEL void make_chirp(const struct pass *p, struct number *x, size_t point) {
    vd sizes = {0};
    UNROLLED (lane, DOUBLES)
        sizes[lane] = distance_from_start(p->f, point * p->lines + p->line[lane]) < p->f->length;
    split_into_limbs(x->parts[0], (vd){0});
    split_into_limbs(x->parts[1], sizes / (double)(INT64_C(2) << p->f->length_bits));
    turn_by_chirp(p, x, point);
    exchange_parts(x);
}

/* Rounds what one addition cannot: subnormal results, and near ties. */
KERNEL double round_slowly(double high, double error, double tail, int exponent, bool narrow) {
    const double leading = (double)(int64_t)(high * 0x1p40) * 0x1p-40;
    const fs_i128 sum = (fs_i128)(int64_t)(leading * 0x1p40) * ((fs_i128)1 << 84) +
                        (fs_i128)(int64_t)((high - leading + error) * 0x1p74) * ((fs_i128)1 << 50) +
                        (int64_t)(tail * 0x1p124);
    return fs_round_scaled((fs_u128)(sum < 0 ? -sum : sum), exponent - 124, sum < 0, narrow);
}

/* The bits that truncation may have spoiled are rounded away first. So a result that needs none of them is
 * exact again: a tie stays a tie, and a constant has one line in its spectrum. */
KERNEL void write_points(const struct pass *p, struct number *x, size_t point) {
    const struct fs_fourier *f = p->f;
    const bool narrow = f->rounding == FS_TO_F32;
    const int exponent = p->exponent - f->scale_bits;
    const double anchor = 0x1.8p-62 * (double)(INT64_C(1) << fs_max((size_t)f->length_bits, 6));
    if (f->scale.parts[0][0] != 1 || fs_is_convolution(f))
        multiply_by_real(x, f->scale.parts[0]);
    for (size_t part = 0; part < 2; part++) {
        const vd *limbs = x->parts[part ^ f->inverse];
        const vd head = limbs[0] + limbs[1], tail = limbs[3] + limbs[4] + anchor - anchor;
        const vd high = head + limbs[2], error = limbs[2] - (high - head), low = error + tail;
        const vd sum = high + low, results = sum * half_power(exponent, 0) * half_power(exponent, 1);
        const vl midpoint = ((vl)results & 0x1fffffff) == 0x10000000;
        const vl doubtful = (low - error != tail) | (narrow ? midpoint : (vl){0}) |
                            ((sum != 0) & (vd_abs(results) <= (narrow ? 0x1p-126 : 0x1p-1022)));
        for (int lane = 0; lane < DOUBLES; lane++) {
            const size_t at = point * p->lines + p->line[lane];
            if (at >= f->length)
                break;
            double result = p->finite ? results[lane] : __builtin_nan("");
            if (doubtful[lane])
                result = round_slowly(high[lane], error[lane], tail[lane], exponent, narrow);
            if (narrow)
                ((fs_f32 *)p->out)[2 * at + part] = (float)result;
            else
                ((fs_f64 *)p->out)[2 * at + part] = result;
        }
    }
}

/* ---- A pass ---- */

/* Passes result k of the short transforms to the next phase, or to the output. */
KERNEL void emit_result(const struct pass *p, struct number *x, size_t k) {
    if (p->phase % 2 == 0) {
        size_t powers[DOUBLES];
        UNROLLED (lane, DOUBLES)
            powers[lane] = k * p->line[lane];
        if (k && p->lines > 1)
            twiddle(x, &p->f->between, powers);
        store_points(p, x, p->between + k, p->length);
    } else if (p->phase == FS_CHIRP_SECOND) {
        store_points(p, x, p->chirp_spectrum + k * p->lines, 1);
    } else if (!fs_is_convolution(p->f)) {
        write_points(p, x, k);
    } else if (p->phase == FS_DATA_SECOND) {
        struct number chirp;
        load_points(p, &chirp, p->chirp_spectrum + k * p->lines);
        multiply(x, &chirp);
        exchange_parts(x);
        store_points(p, x, p->spectrum + k * p->lines, 1);
    } else if (k * p->lines < p->f->length) {
        exchange_parts(x);
        turn_by_chirp(p, x, k);
        write_points(p, x, k);
    }
}

/* Decimation in frequency, depth first. These points give the results first, first + stride and so on. */
KERNEL void transform(const struct pass *p, struct number *x, size_t count, size_t first, size_t stride) {
    if (count == 1) {
        emit_result(p, x, first);
        return;
    }
    const struct fs_root *roots = p->f->twiddles[p->phase % 2];
    const size_t radix = count % 3 == 0 ? 3 : count % 5 == 0 ? 5 : count % 7 == 0 ? 7 : count % 4 ? 2 : 4;
    const size_t step = count / radix;
    for (size_t i = 0; i < step; i++) {
        if (radix == 4)
            butterfly_4(x + i, step);
        else if (radix == 2)
            butterfly_2(x + i, step);
        else
            butterfly_odd(x + i, step, radix, roots, step * stride);
        for (size_t k = 0; k < radix; k++)
            if (i && k)
                multiply_by_root(x + i + k * step, roots + i * k * stride);
            else
                carry(x + i + k * step);
    }
    for (size_t k = 0; k < radix; k++)
        transform(p, x + k * step, step, first + k * stride, stride * radix);
}

KERNEL void do_lines(struct pass *p, size_t first, size_t last, struct number *x) {
    for (; first < last; first += DOUBLES) {
        UNROLLED (lane, DOUBLES)
            p->line[lane] = fs_min(first + (size_t)lane, last - 1);
        for (size_t point = 0; point < p->length; point++)
            if (p->phase == FS_CHIRP_FIRST)
                make_chirp(p, x + point, point);
            else if (p->phase == FS_DATA_FIRST)
                read_points(p, x + point, point);
            else
                load_points(p, x + point, (p->phase % 2 ? p->between : p->spectrum) + point * p->lines);
        transform(p, x, p->length, 0, 1);
    }
}

KERNEL void do_items(const struct fs_args *args, size_t row, enum fs_fourier_phase phase,
                     struct fs_fourier_work *work, size_t first, size_t last, void *scratch) {
    const struct fs_fourier *f = args->more;
    const fs_f64 *in = fs_row(args->in[0], row);
    if (phase == FS_FIND_PEAK) {
        uint64_t peak = 0;
        for (size_t i = 0; i < 2 * f->length; i++)
            peak = fs_max(peak, fs_bits_of_double(in[i]) & INT64_MAX);
        work->peak = peak;
        return;
    }
    const int top = fs_exponent_of(work->peak) + 64 - __builtin_clzll(fs_significand_of(work->peak) | 1);
    const size_t spectrum = fs_is_convolution(f) ? f->size : 0;
    struct pass p = {.f = f,
                     .phase = phase,
                     .length = f->sides[phase % 2],
                     .lines = f->sides[!(phase % 2)],
                     .in = in,
                     .out = fs_row(args->out, row),
                     .between = work->points,
                     .chirp_spectrum = work->points + spectrum,
                     .spectrum = work->points + 2 * spectrum,
                     .finite = work->peak >> 52 != 0x7ff,
                     .exponent = top + f->length_bits + 1};
    do_lines(&p, first * FS_FOURIER_GROUP, fs_min(last * FS_FOURIER_GROUP, p.lines), scratch);
}

KERNEL void fft(FS_KERNEL_PARAMETERS) {
    const struct fs_fourier *f = args->more;
    if (f->phase != FS_EVERY_PHASE) {
        const size_t items = fs_fourier_items(f, f->phase);
        for (size_t item = first; item < last; item++)
            do_items(args, item / items, f->phase, fs_row(args->in[1], item / items), item % items,
                     item % items + 1, scratch);
        return;
    }
    struct fs_fourier_work *work = (void *)((uint8_t *)scratch + fs_fourier_line_bytes(f));
    for (size_t row = first; row < last; row++) {
        do_items(args, row, FS_FIND_PEAK, work, 0, 1, scratch);
        for (enum fs_fourier_phase phase = row == first ? 0 : FS_DATA_FIRST; phase < FS_FIND_PEAK; phase++)
            if (fs_has_phase(f, phase))
                do_items(args, row, phase, work, 0, fs_fourier_items(f, phase), scratch);
    }
}
