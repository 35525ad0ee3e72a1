/* A transform's sizes and its tables of roots of unity, whose number is a few times the square root of the
 * length. */
#include "kernels/exact/fourier/fixed.h"
#include "kernels/exact/fourier/fourier.h"

static int bits_for(size_t count) { return count > 1 ? 64 - __builtin_clzll(count - 1) : 0; }

/* Divides the prime factors between two sides of about equal length. Returns false if a factor is above 7. */
static bool split(size_t size, size_t sides[2]) {
    static const size_t radices[] = {7, 5, 4, 3, 2};
    sides[0] = sides[1] = 1;
    for (size_t i = 0; i < FS_COUNT(radices); i++)
        for (; size % radices[i] == 0; size /= radices[i])
            sides[sides[1] < sides[0]] *= radices[i];
    return size == 1;
}

static size_t convolution_size(size_t length) {
    size_t least = SIZE_MAX;
    for (size_t odd = 1; odd <= 7; odd += 2)
        least = fs_min(least, odd << bits_for(fs_ceil_div(2 * length - 1, odd)));
    return least;
}

static size_t fine_roots(size_t order) { return (size_t)1 << bits_for(order) / 2; }
static size_t circle_roots(size_t order) { return fine_roots(order) + fs_ceil_div(order, fine_roots(order)); }

size_t fs_size_fourier(struct fs_fourier *f) {
    f->length_bits = bits_for(f->length);
    f->size = split(f->length, f->sides) ? f->length : convolution_size(f->length);
    split(f->size, f->sides);
    return f->sides[0] + f->sides[1] + circle_roots(f->size) +
           (fs_is_convolution(f) ? circle_roots(2 * f->length) : 0);
}

static struct fs_root as_limbs(struct complex z) {
    struct fs_root root;
    for (int part = 0; part < 2; part++) {
        fs_i128 rest = part ? z.imaginary : z.real;
        double unit = 0x1p-124;
        for (int limb = FS_LIMBS - 1; limb; limb--, unit *= 0x1p25) {
            const int32_t digit = (int32_t)((rest + (1 << 24)) & ((1 << 25) - 1)) - (1 << 24);
            root.parts[part][limb] = digit * unit;
            rest = (rest - digit) >> 25;
        }
        root.parts[part][0] = (int32_t)rest * unit;
    }
    return root;
}

/* Roots 0, step, 2 step and so on. Each is a product of one series for each bit of its number. */
static const struct fs_root *add_roots(struct fs_root **next, size_t count, size_t step, size_t order) {
    struct complex series[32], leading[33]; /* leading[b]: the product for the bits from b up */
    const int bits = bits_for(count);
    for (int bit = 0; bit <= bits; bit++)
        leading[bit] = (struct complex){ONE, 0};
    for (int bit = 0; bit < bits; bit++)
        series[bit] = root_of_unity(step << bit, order);
    struct fs_root *roots = *next;
    roots[0] = as_limbs(leading[0]);
    for (size_t i = 1; i < count; i++) {
        const int lowest = __builtin_ctzll(i);
        const struct complex root = product(leading[lowest + 1], series[lowest]);
        for (int bit = 0; bit <= lowest; bit++)
            leading[bit] = root;
        roots[i] = as_limbs(root);
    }
    *next += count;
    return roots;
}

static struct fs_circle add_circle(struct fs_root **next, size_t order) {
    const size_t fine = fine_roots(order);
    struct fs_circle circle = {.fine = add_roots(next, fine, 1, order), .bits = bits_for(fine)};
    circle.coarse = add_roots(next, fs_ceil_div(order, fine), fine, order);
    return circle;
}

/* Newton's iteration for 1 / sqrt(f) from 1/2, where the length is f 4^bits with f from 1 to 4. A
 * convolution comes out times its size over 2^(length_bits + 1). */
static void set_scale(struct fs_fourier *f) {
    const int bits = (63 - __builtin_clzll(f->length)) / 2;
    const fs_i128 quarter = (fs_i128)f->length << (POINT - 2 * bits - 2);
    fs_i128 root = quarter == ONE / 4 ? ONE : ONE / 2;
    for (int step = 0; step < 10; step++)
        root += times(root, ONE / 2 - 2 * times(quarter, times(root, root)));
    fs_i128 scale = !f->roots ? ONE : f->roots == 1 ? root : times(root, root);
    if (fs_is_convolution(f))
        scale = times(scale, (fs_i128)(quotient(UINT64_C(1) << f->length_bits, 0, f->size) >> (128 - POINT)));
    f->scale = as_limbs((struct complex){scale, 0});
    f->scale_bits = f->roots * bits - fs_is_convolution(f);
}

void fs_prepare_fourier(struct fs_fourier *f, struct fs_root *tables) {
    for (int side = 0; side < 2; side++)
        f->twiddles[side] = add_roots(&tables, f->sides[side], 1, f->sides[side]);
    f->between = add_circle(&tables, f->size);
    if (fs_is_convolution(f))
        f->chirp = add_circle(&tables, 2 * f->length);
    set_scale(f);
}
