/* Partitioned convolution by a work-group. libsimd/kernels/audio/dsp.h has the algebra, and scalar.c the order
 * of the operations. */

/* A row of `words`. The spectra and the sums are rings with 2n floats for each block of n frames. */
struct partitions {
    uint32_t n, count, roots, response;
    uint32_t in, in_stride, in_mask, in_delay;
    uint32_t spectra, spectra_mask, sums, sums_mask, out, out_mask;
};
#define PARTITIONS_AT(word) (*(GLOBAL const struct partitions *)(words + (word)))

/* The spectrum of the block that starts at frame t, with the block before it. */
FUNCTION void transform(GLOBAL float *memory, GLOBAL const float *table, struct partitions p, uint32_t t) {
    GLOBAL float *re = memory + p.spectra + 2 * (t & p.spectra_mask), *im = re + p.n;
    PARALLEL_FOR(i, 2 * p.n) re[i] = memory[p.in + ((t - p.n + i - p.in_delay) & p.in_mask) * p.in_stride];
    BARRIER();
    uint32_t level = 62 - leading_zeros64(p.n);
    do {
        const uint32_t d = 1u << level;
        PARALLEL_FOR(i, p.n / 2) {
            const uint32_t a = 2 * i - (i & (d - 1)), b = a + d, root = p.roots + ((p.n / 2 + i) >> level);
            const float c = table[root], s = table[p.n + root], ar = re[a], ai = im[a];
            const float tr = re[b] * c - im[b] * s, ti = re[b] * s + im[b] * c;
            re[a] = ar + tr, im[a] = ai + ti;
            re[b] = ar - tr, im[b] = ai - ti;
        }
        BARRIER();
    } while (level--);
}

/* From the spectra up to that of the block at frame t, the output of the block after it. */
FUNCTION void respond(GLOBAL float *memory, GLOBAL const float *table, struct partitions p, uint32_t t) {
    GLOBAL float *re = memory + p.sums + 2 * (t & p.sums_mask), *im = re + p.n;
    PARALLEL_FOR(i, p.n) {
        float sr = 0, si = 0;
        for (uint32_t k = 0; k < p.count; k++) {
            GLOBAL const float *x = memory + p.spectra + 2 * ((t - k * p.n) & p.spectra_mask) + i;
            GLOBAL const float *h = table + p.response + 2 * k * p.n + i;
            sr += x[0] * h[0] - x[p.n] * h[p.n];
            si += x[0] * h[p.n] + x[p.n] * h[0];
        }
        re[i] = sr, im[i] = si;
    }
    BARRIER();
    uint32_t level = 0;
    do {
        const uint32_t d = 1u << level;
        PARALLEL_FOR(i, p.n / 2) {
            const uint32_t a = 2 * i - (i & (d - 1)), b = a + d, root = p.roots + ((p.n / 2 + i) >> level);
            const float c = table[root], s = table[p.n + root], dr = re[a] - re[b], di = im[a] - im[b];
            re[a] += re[b], im[a] += im[b];
            re[b] = dr * c + di * s, im[b] = di * c - dr * s;
        }
        BARRIER();
    } while (1u << ++level < p.n);
    PARALLEL_FOR(i, p.n) memory[p.out + ((t + p.n + i) & p.out_mask)] = im[i];
}

/* Each slice is one of the blocks that these frames complete. */
KERNEL transforms(PARAMETERS) {
    const struct partitions p = PARTITIONS_AT(setting);
    transform(MEMORY, table, p, (first / p.n + SLICE) * p.n);
}

KERNEL responses(PARAMETERS) {
    const struct partitions p = PARTITIONS_AT(setting);
    respond(MEMORY, table, p, (first / p.n + SLICE) * p.n);
}
