/* FIR filters and partitioned convolution. Lanes are frames in the first and frequencies in the second. */

INLINE void fir_vectors(float *out, const float *x, const float *taps, size_t count, int vectors) {
    vf sums[8] = {0};
    for (size_t k = 0; k < count; k++) {
        const vf tap = vf_splat(taps[count - 1 - k]);
        UNROLLED (v, vectors)
            sums[v] += vf_load(x + k + v * LANES) * tap;
    }
    UNROLLED (v, vectors)
        vf_store(out + v * LANES, sums[v]);
}

KERNEL void dsp_fir(FS_KERNEL_PARAMETERS) {
    const struct fs_dsp_call *call = args->more;
    size_t t = 0;
    for (; t + 8 * LANES <= last - first; t += 8 * LANES)
        fir_vectors(call->ports[0].data + t, call->ports[1].data + t, call->table, (size_t)call->words[0], 8);
    for (; t < last - first; t += 2 * LANES)
        fir_vectors(call->ports[0].data + t, call->ports[1].data + t, call->table, (size_t)call->words[0], 2);
}

typedef struct {
    vf re, im;
} vc;

INLINE vc vc_load(const float *spectrum, size_t n) { return (vc){vf_load(spectrum), vf_load(spectrum + n)}; }
INLINE vc vc_splat(const float *spectrum, size_t n) {
    return (vc){vf_splat(spectrum[0]), vf_splat(spectrum[n])};
}
INLINE vc vc_add(vc a, vc b) { return (vc){a.re + b.re, a.im + b.im}; }
INLINE vc vc_sub(vc a, vc b) { return (vc){a.re - b.re, a.im - b.im}; }
INLINE vc vc_mul(vc a, vc b) { return (vc){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
INLINE vc vc_mul_conjugate(vc a, vc b) { return (vc){a.re * b.re + a.im * b.im, a.im * b.re - a.re * b.im}; }

INLINE void vc_store(float *spectrum, size_t n, vc x) {
    vf_store(spectrum, x.re);
    vf_store(spectrum + n, x.im);
}

INLINE void butterfly(bool inverse, vc *a, vc *b, vc root) {
    const vc other = inverse ? *b : vc_mul(*b, root), difference = vc_sub(*a, other);
    *a = vc_add(*a, other);
    *b = inverse ? vc_mul_conjugate(difference, root) : difference;
}

/* One pass over memory does the level of distance d and, if `levels` is 2, that of d / 2. */
INLINE void wide_levels(bool inverse, int levels, const struct fs_dsp_partitions *p, const float *from,
                        size_t d) {
    float *to = p->output;
    const size_t n = p->length, step = d / (size_t)levels;
    for (size_t start = 0, root = n / (2 * d); start < n; start += 2 * d, root++) {
        const vc outer = vc_splat(p->roots + root, n);
        const vc inner[2] = {vc_splat(p->roots + 2 * root, n), vc_splat(p->roots + 2 * root + 1, n)};
        for (size_t i = start; i < start + step; i += LANES) {
            vc x[4];
            UNROLLED (k, 2 * levels)
                x[k] = vc_load(from + i + (size_t)k * step, n);
            UNROLLED (k, inverse && levels == 2 ? 2 : 0)
                butterfly(true, &x[2 * k], &x[2 * k + 1], inner[k]);
            UNROLLED (k, levels)
                butterfly(inverse, &x[k], &x[k + levels], outer);
            UNROLLED (k, !inverse && levels == 2 ? 2 : 0)
                butterfly(false, &x[2 * k], &x[2 * k + 1], inner[k]);
            UNROLLED (k, 2 * levels)
                vc_store(to + i + (size_t)k * step, n, x[k]);
        }
    }
}

INLINE void vc_exchange(vc *a, vc *b, int d) {
    exchange(&a->re, &b->re, d);
    exchange(&a->im, &b->im, d);
}

enum { HALF = 16 / LANES, BLOCK = 64 }; /* the vectors of 16 elements; the floats of 32 */

/* The levels of distance 8 and less, on 32 elements. Before each, the two halves exchange elements until one
 * has the first of every pair and the other the second. That leaves the even elements in front. */
INLINE void narrow_levels(bool inverse, vc x[2 * HALF], const float *roots) {
    UNROLLED (turn, 4) {
        const int level = inverse ? turn : 3 - turn, d = 1 << level;
        UNROLLED (v, inverse ? HALF : 0)
            butterfly(true, &x[v], &x[HALF + v], vc_load(roots + 32 * level + v * LANES, 16));
        UNROLLED (v, HALF)
            if (d < LANES) {
                vc_exchange(&x[v], &x[HALF + v], d);
            } else if (v & d / LANES) {
                const vc moved = x[v];
                x[v] = x[HALF + (v ^ d / LANES)];
                x[HALF + (v ^ d / LANES)] = moved;
            }
        UNROLLED (v, inverse ? 0 : HALF)
            butterfly(false, &x[v], &x[HALF + v], vc_load(roots + 32 * level + v * LANES, 16));
    }
}

/* For each 32 elements: the end of the transform, the products with every partition, and the start of the
 * inverse. The response and the history are then read once and in order, while there is arithmetic to do. */
INLINE void multiply(const struct fs_dsp_partitions *p, size_t newest) {
    const size_t n = p->length, row = p->count * BLOCK;
    const float *response = p->response, *roots = p->by_lane;
    float *history = p->history, *spectrum = p->output;
    for (size_t i = 0; i < n; i += 32, history += row, roots += 2 * BLOCK) {
        vc x[2 * HALF];
        UNROLLED (v, 2 * HALF)
            x[v] = vc_load(spectrum + i + v * LANES, n);
        narrow_levels(false, x, roots);
        UNROLLED (v, 2 * HALF) {
            vc_store(history + newest * BLOCK + v * LANES, 32, x[v]);
            x[v] = (vc){{0}, {0}};
        }
        for (size_t left = row, at = newest * BLOCK; left; left -= BLOCK, at = (at ? at : row) - BLOCK) {
            UNROLLED (v, 2 * HALF)
                x[v] = vc_add(
                    x[v], vc_mul(vc_load(history + at + v * LANES, 32), vc_load(response + v * LANES, 32)));
            response += BLOCK;
        }
        narrow_levels(true, x, roots);
        UNROLLED (v, 2 * HALF)
            vc_store(spectrum + i + v * LANES, n, x[v]);
    }
}

KERNEL void advance(const struct fs_dsp_partitions *p, size_t block) {
    size_t d = p->length / 2;
    for (const float *from = p->input; d > 16; d /= 4, from = p->output)
        wide_levels(false, 2, p, from, d);
    if (d == 16)
        wide_levels(false, 1, p, p->output, d);
    multiply(p, block % p->count);
    if (d == 16)
        wide_levels(true, 1, p, p->output, d);
    for (d *= 4; d < p->length; d *= 4)
        wide_levels(true, 2, p, p->output, d);
}

KERNEL void dsp_convolve(FS_KERNEL_PARAMETERS) { fs_dsp_convolve(args->more, first, last, advance); }
