/* From sums, which are [plane][matrix][row][column] and int32, or float32 for fp8, to results. */

FUNCTION int32_t sum_of(int32_t word, int fp8) { return fp8 ? (int32_t)bits_float(word) : word; }

/* Congruent to x, and within 5/8 of the modulus, for x up to 2^30. */
FUNCTION int32_t reduced(int32_t x, GLOBAL const struct modulus *modulus) {
    return x - rounded_high(x, modulus->reciprocal) * modulus->value;
}

/* Makes room for the next chunk's products. A plane is a whole number of groups. */
KERNEL fold(GLOBAL int32_t *RESTRICT sums, int32_t plane, GLOBAL const struct modulus *RESTRICT moduli,
            int32_t fp8) {
    const int32_t residue =
        reduced(sum_of(sums[ITEM], fp8), moduli + GROUP / (plane / GROUP_SIZE) / (fp8 ? 3 : 1));
    sums[ITEM] = fp8 ? (int32_t)float_bits((float)residue) : residue;
}

FUNCTION int32_t fp8_residue(GLOBAL const int32_t *sums, int64_t plane,
                             GLOBAL const struct modulus *modulus) {
    const int32_t first = reduced(sum_of(sums[0], 1), modulus),
                  second = reduced(sum_of(sums[plane], 1), modulus),
                  third = reduced(sum_of(sums[2 * plane], 1), modulus), base = modulus->base;
    return reduced(base == 16 ? 240 * first - 15 * second + 16 * third : base * (first + second) + third,
                   modulus);
}

FUNCTION void add_multiple(int64_t *limbs, int32_t factor, GLOBAL const struct modulus *modulus,
                           int is_long) {
    UNROLLED
        for (int i = 0; i < LIMBS; i++) {
            if (i < 4 || is_long)
                limbs[i] += (int64_t)factor * modulus->basis[i];
        }
}

/* The Chinese remainder theorem as a sum over a basis, less the nearest multiple of the moduli's product,
 * which is the basis of the row after the last. */
FUNCTION struct wide exact_sum(GLOBAL const int32_t *sums, int64_t plane, GLOBAL const struct modulus *moduli,
                               int count, int fp8) {
    int64_t limbs[LIMBS] = {0}, quotient = 1 << (SHARE_BITS - 1);
    const int is_long = moduli[count].value > 4;
    if (fp8) {
        for (int i = 0; i < count; i++) {
            const int32_t residue = fp8_residue(sums + 3 * i * plane, plane, moduli + i);
            quotient += (int64_t)residue * moduli[i].share;
            add_multiple(limbs, residue, moduli + i, is_long);
        }
    } else {
        _Pragma("unroll 4") for (int i = 0; i < count; i++) {
            const int32_t residue = reduced(sums[i * plane], moduli + i);
            quotient += (int64_t)residue * moduli[i].share;
            add_multiple(limbs, residue, moduli + i, is_long);
        }
    }
    add_multiple(limbs, -(int32_t)(quotient >> SHARE_BITS), moduli + count, is_long);

    struct wide sum = widened(0, 0);
    int64_t carry = 0;
    UNROLLED
        for (int i = 0; i < 8; i++) {
            carry += i < LIMBS ? limbs[i] : 0;
            sum.words[i / 2] |= (uint64_t)(uint32_t)carry << i % 2 * 32;
            carry >>= 32;
        }
    return sum;
}

struct result {
    uint64_t high, low; /* bits */
};

FUNCTION struct term double_term(uint64_t bits) { return unpack(bits, 8 | FLOATING | SIGNED); }

FUNCTION struct result rounded(struct wide sum, int exponent, int32_t mode) {
    struct result result = {nearest(sum, exponent, mode == SINGLE), 0};
    const struct term high = double_term(result.high);
    if (mode == DOUBLE_DOUBLE && high.exponent != NOT_FINITE)
        result.low = nearest(added(sum, widened(high.mantissa, high.exponent - exponent), !high.negative),
                             exponent, 0);
    return result;
}

FUNCTION double peak_of(struct line line) {
    return line.width ? bits_double((uint64_t)(line.width + 1023) << 52) : 0;
}

/* As fs_ozaki_suffices, with the same roundings in the same order. */
FUNCTION int suffices(struct line a, struct line b, double ratio, uint64_t bits) {
    const double error = (a.lost * peak_of(b) + b.lost * peak_of(a)) * (0.5 + 0.5 / 65536);
    const uint64_t size = bits << 1 >> 1;
    if (size >> 52 == 0 || size >> 52 == 2047)
        return error == 0;
    return bits_double(size - ((uint64_t)(a.unit + b.unit) << 52)) >= error * ratio;
}

/* Where an element of a block lies: its lines, counted through the batch, and its place in the result. */
struct element {
    int32_t row, column;
    int64_t place; /* -1 in the padding */
};

#define BLOCK                                                                                                \
    int32_t first_matrix, int32_t first_row, int32_t first_column, uint32_t block_rows, uint32_t block_columns
#define ELEMENT(index, m, n)                                                                                 \
    element_at(index, m, n, first_matrix, first_row, first_column, block_rows, block_columns)

FUNCTION struct element element_at(uint32_t index, int32_t m, int32_t n, BLOCK) {
    const uint32_t line = index / block_columns;
    const int32_t matrix = first_matrix + line / block_rows, row = first_row + line % block_rows,
                  column = first_column + index % block_columns;
    struct element at = {matrix * m + row, matrix * n + column, -1};
    if (row < m && column < n)
        at.place = (int64_t)at.row * n + column;
    return at;
}

FUNCTION void store(struct result result, int32_t mode, int64_t place, GLOBAL uint64_t *high,
                    GLOBAL uint64_t *low) {
    if (mode == SINGLE)
        ((GLOBAL uint32_t *)high)[place] = (uint32_t)result.high;
    else
        high[place] = result.high;
    if (mode == DOUBLE_DOUBLE)
        low[place] = result.low;
}

/* An item reads an element's sums once, and stores it rounded. If what the scaling lost leaves it in doubt, or
 * if it is an integer that does not fit, it goes on the list `pending`, whose length is `pending_count`. */
KERNEL rebuild(GLOBAL const int32_t *RESTRICT sums, int32_t plane,
               GLOBAL const struct modulus *RESTRICT moduli, int32_t count, int32_t fp8,
               GLOBAL const struct line *RESTRICT rows, GLOBAL const struct line *RESTRICT columns, int32_t m,
               int32_t n, double ratio, BLOCK, int32_t mode, GLOBAL uint64_t *high, GLOBAL uint64_t *low,
               GLOBAL uint32_t *pending, GLOBAL uint32_t *pending_count) {
    const uint32_t index = (uint32_t)ITEM;
    const struct element at = ELEMENT(index, m, n);
    if (at.place < 0)
        return;
    const struct wide sum = exact_sum(sums + index, plane, moduli, count, fp8);
    const struct line a = rows[at.row], b = columns[at.column];
    const int exponent = a.unit + b.unit, kind = a.kind | b.kind;

    struct result result = {nan_bits(mode == SINGLE), 0};
    int is_final = kind == HAS_NAN;
    if (mode == INTEGERS) {
        const uint64_t sign = 0 - (sum.words[0] >> 63);
        result.high = sum.words[0];
        is_final = sum.words[1] == sign && sum.words[2] == sign;
    } else if (kind == FINITE && mode == FP64) {
        result.high = nearest(sum, exponent, 0);
        is_final = suffices(a, b, ratio, result.high);
    } else if (kind == FINITE) {
        /* A lost term is off by half a unit at most. */
        const struct wide error =
            added(widened(b.width ? a.lost : 0, b.width - 1), widened(a.width ? b.lost : 0, a.width - 1), 0);
        result = rounded(added(sum, error, 0), exponent, mode);
        const struct result below = a.lost | b.lost ? rounded(added(sum, error, 1), exponent, mode) : result;
        is_final = below.high == result.high && below.low == result.low;
    }
    store(result, mode, at.place, high, low);
    if (!is_final)
        pending[count_up(pending_count)] = index;
}
