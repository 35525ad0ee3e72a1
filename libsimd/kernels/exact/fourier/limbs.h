/* Arithmetic on numbers of five limbs, one in each lane. Sums leave their limbs uncarried. A product leaves
 * out the limbs' products below 2^-124, and so errs by a few of those units.
 *
 * Column k of a product counts 2^(-48 - 25 k), so it is exact up to 32 times 2^(-25 k). A sum of four carried
 * numbers times a root of unity reaches 31.1, and a butterfly of radix 7 less. */

#define EACH_LIMB(part, limb)                                                                                \
    UNROLLED (part, 2)                                                                                       \
        UNROLLED (limb, FS_LIMBS)

struct number {
    vd parts[2][FS_LIMBS];
};

/* To the nearest multiple of a limb's unit. */
INLINE vd to_unit(vd x, int limb) {
    static const double anchors[FS_LIMBS] = {0x1.8p28, 0x1.8p3, 0x1.8p-22, 0x1.8p-47, 0x1.8p-72};
    return x + anchors[limb] - anchors[limb];
}

/* For magnitudes up to 1. */
INLINE void split_into_limbs(vd *limbs, vd x) {
    UNROLLED (limb, FS_LIMBS)
        x -= limbs[limb] = to_unit(x, limb);
}

INLINE void carry_limbs(vd *to, const vd *from) {
    vd sum = from[FS_LIMBS - 1];
    UNROLLED (i, FS_LIMBS - 1) {
        const int above = FS_LIMBS - 2 - i;
        const vd carry = to_unit(sum, above);
        to[above + 1] = sum - carry;
        sum = from[above] + carry;
    }
    to[0] = sum;
}

/* Only the carries out of the last column and into the one above it can round, by a unit. */
INLINE void carry_columns(vd *to, const vd *columns) {
    vd carry = to_unit(columns[FS_LIMBS - 1], FS_LIMBS - 1);
    UNROLLED (i, FS_LIMBS - 1) {
        const int above = FS_LIMBS - 2 - i;
        const vd sum = columns[above] + carry;
        carry = to_unit(sum, above);
        to[above + 1] = sum - carry;
    }
    to[0] = carry;
}

INLINE void add_to_columns(vd *columns, const vd *x, int limb, vd factor) {
    UNROLLED (i, FS_LIMBS)
        if (i + limb < FS_LIMBS)
            columns[i + limb] = vd_multiply_add(x[i], factor, columns[i + limb]);
}

/* Adds x times a real constant to the columns of both parts. */
INLINE void add_multiple(struct number *columns, const struct number *x, const double *constant) {
    EACH_LIMB(part, limb) {
        add_to_columns(columns->parts[part], x->parts[part], limb, vd_splat(constant[limb]));
    }
}

INLINE void carry_product(struct number *to, const struct number *columns) {
    UNROLLED (part, 2)
        carry_columns(to->parts[part], columns->parts[part]);
}

KERNEL void carry(struct number *x) {
    UNROLLED (part, 2)
        carry_limbs(x->parts[part], x->parts[part]);
}

/* Each takes the product in place of x. The other factor is carried, and at most 1. */
KERNEL void multiply(struct number *x, const struct number *y) {
    struct number columns = {0};
    UNROLLED (limb, FS_LIMBS) {
        add_to_columns(columns.parts[0], x->parts[0], limb, y->parts[0][limb]);
        add_to_columns(columns.parts[1], x->parts[1], limb, y->parts[0][limb]);
        add_to_columns(columns.parts[0], x->parts[1], limb, -y->parts[1][limb]);
        add_to_columns(columns.parts[1], x->parts[0], limb, y->parts[1][limb]);
    }
    carry_product(x, &columns);
}

KERNEL void multiply_by_root(struct number *x, const struct fs_root *root) {
    struct number y;
    EACH_LIMB(part, limb) { y.parts[part][limb] = vd_splat(root->parts[part][limb]); }
    multiply(x, &y);
}

KERNEL void multiply_by_real(struct number *x, const double *constant) {
    struct number columns = {0};
    add_multiple(&columns, x, constant);
    carry_product(x, &columns);
}

INLINE void exchange_parts(struct number *x) {
    UNROLLED (limb, FS_LIMBS) {
        const vd real = x->parts[0][limb];
        x->parts[0][limb] = x->parts[1][limb];
        x->parts[1][limb] = real;
    }
}
