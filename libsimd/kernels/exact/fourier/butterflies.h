/* Transforms in place of 2, 3, 4, 5 or 7 carried numbers that lie `step` apart. The results are uncarried. */

KERNEL void butterfly_2(struct number *x, size_t step) {
    EACH_LIMB(part, limb) {
        const vd a = x[0].parts[part][limb], b = x[step].parts[part][limb];
        x[0].parts[part][limb] = a + b;
        x[step].parts[part][limb] = a - b;
    }
}

KERNEL void butterfly_4(struct number *x, size_t step) {
    for (int limb = 0; limb < FS_LIMBS; limb++) {
        vd even[2], odd[2];
        UNROLLED (part, 2) {
            const vd a = x[0].parts[part][limb], b = x[step].parts[part][limb],
                     c = x[2 * step].parts[part][limb], d = x[3 * step].parts[part][limb];
            x[0].parts[part][limb] = (a + c) + (b + d);
            x[2 * step].parts[part][limb] = (a + c) - (b + d);
            even[part] = a - c, odd[part] = b - d;
        }
        x[step].parts[0][limb] = even[0] + odd[1];
        x[step].parts[1][limb] = even[1] - odd[0];
        x[3 * step].parts[0][limb] = even[0] - odd[1];
        x[3 * step].parts[1][limb] = even[1] + odd[0];
    }
}

/* The sum of terms[j - 1] times one part of root j k, for j from 1 to half of the radix. */
KERNEL void combine(struct number *to, const struct number *terms, size_t radix, size_t k,
                    const struct fs_root *roots, size_t root_step, int part) {
    struct number columns = {0};
    for (size_t j = 0, power = k; j < radix / 2; j++, power += power + k < radix ? k : k - radix)
        add_multiple(&columns, &terms[j], roots[power * root_step].parts[part]);
    carry_product(to, &columns);
}

/* Terms j and radix - j share a cosine, and have opposite sines. So do the results. */
KERNEL void butterfly_odd(struct number *x, size_t step, size_t radix, const struct fs_root *roots,
                          size_t root_step) {
    struct number sums[3], differences[3], even, odd;
    for (size_t j = 1; j <= radix / 2; j++)
        EACH_LIMB(part, limb) {
            const vd a = x[j * step].parts[part][limb], b = x[(radix - j) * step].parts[part][limb];
            sums[j - 1].parts[part][limb] = a + b;
            differences[j - 1].parts[part][limb] = a - b;
        }
    for (size_t k = 1; k <= radix / 2; k++) {
        combine(&even, sums, radix, k, roots, root_step, 0);
        combine(&odd, differences, radix, k, roots, root_step, 1);
        EACH_LIMB(part, limb) {
            const vd shared = x->parts[part][limb] + even.parts[part][limb];
            x[(part ? k : radix - k) * step].parts[part][limb] = shared + odd.parts[!part][limb];
            x[(part ? radix - k : k) * step].parts[part][limb] = shared - odd.parts[!part][limb];
        }
    }
    for (size_t j = 0; j < radix / 2; j++)
        EACH_LIMB(part, limb) { x->parts[part][limb] += sums[j].parts[part][limb]; }
}
