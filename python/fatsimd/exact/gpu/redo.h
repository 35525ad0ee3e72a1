/* Recomputes the pending elements exactly, with a long (Kulisch) accumulator. A digit has 23 bits to spare,
 * so MOST_TERMS products need no carry. Two digits below the least product are always zero. */
enum { DIGIT_BITS = 40, DIGITS = 110, LOWEST_BIT = -2 * 1074 - 2 * DIGIT_BITS };
enum { SAW_PLUS_INFINITY = 1, SAW_MINUS_INFINITY = 2, SAW_NAN = 3 };

#define DIGIT_MASK (((uint64_t)1 << DIGIT_BITS) - 1)

FUNCTION void add_product(IN_SHARED int64_t *digits, int step, struct term a, struct term b) {
    const uint64_t low = a.mantissa * b.mantissa, high = multiply_high64(a.mantissa, b.mantissa);
    const uint32_t position = a.exponent + b.exponent - LOWEST_BIT;
    UNROLLED
        for (int i = 0; i < 4; i++) {
            const int shift = (int)(position % DIGIT_BITS) - DIGIT_BITS * i;
            const int64_t digit = (shifted(low, shift) | shifted(high, shift + 64)) & DIGIT_MASK;
            digits[(position / DIGIT_BITS + i) * step] += a.negative != b.negative ? -digit : digit;
        }
}

FUNCTION int special_product(struct term a, struct term b) {
    /* One factor is not finite. The product is NaN if either is a NaN, which is not finite and has a
     * mantissa, or a zero, which is finite and has none. */
    if ((a.exponent == NOT_FINITE) == (a.mantissa != 0) || (b.exponent == NOT_FINITE) == (b.mantissa != 0))
        return SAW_NAN;
    return a.negative != b.negative ? SAW_MINUS_INFINITY : SAW_PLUS_INFINITY;
}

/* PoCL 3.1 gives a function that is not inlined its own copy of a shared array that it is always called with. */
#define INLINED FUNCTION __attribute__((always_inline))

INLINED uint64_t nearest_to_digits(IN_SHARED const int64_t *digits, IN_SHARED int64_t *magnitude,
                                   int single) {
    int64_t carry = 0;
    for (int i = 0; i < DIGITS; i++)
        carry = (carry + digits[i]) >> DIGIT_BITS;
    const int negative = carry < 0;
    int top = 2, bottom = DIGITS;
    carry = 0;
    for (int i = 0; i < DIGITS; i++, carry >>= DIGIT_BITS) {
        carry += negative ? -digits[i] : digits[i];
        magnitude[i] = carry & DIGIT_MASK;
        if (carry & DIGIT_MASK) {
            top = i;
            bottom = i < bottom ? i : bottom;
        }
    }
    struct wide leading = widened(bottom < top - 2, 0);
    UNROLLED
        for (int i = 0; i < 3; i++) {
            leading = added(leading, widened(magnitude[top - 2 + i], 1 + DIGIT_BITS * i), 0);
        }
    return sign_bit(negative, single) | nearest(leading, LOWEST_BIT + (top - 2) * DIGIT_BITS - 1, single);
}

INLINED struct result rounded_digits(IN_SHARED int64_t *digits, IN_SHARED int64_t *scratch, int saw,
                                     int32_t mode) {
    const int single = mode == SINGLE;
    struct result result = {nan_bits(single), 0};
    if (saw != SAW_NAN)
        result.high = saw ? sign_bit(saw == SAW_MINUS_INFINITY, single) | infinity_bits(single)
                          : nearest_to_digits(digits, scratch, single);
    const struct term high = double_term(result.high), minus_one = {1, 0, 1};
    if (mode == DOUBLE_DOUBLE && high.exponent != NOT_FINITE) {
        add_product(digits, 1, high, minus_one);
        result.low = nearest_to_digits(digits, scratch, 0);
    }
    return result;
}

/* A group is one warp and takes one element. Each item has an accumulator of its own, in its own bank, so no
 * atomics are needed. */
KERNEL redo(OPERAND(a), OPERAND(b), BLOCK, int32_t mode, GLOBAL uint64_t *high, GLOBAL uint64_t *low,
            GLOBAL const uint32_t *pending) {
    SHARED int64_t digits[DIGITS * LANES], total[DIGITS];
    SHARED int32_t seen[LANES];
    const struct operand a = AS_STRUCT(a), b = AS_STRUCT(b);
    const struct element at = ELEMENT(pending[GROUP], a.lines, b.lines);
    int saw = 0;
    for (int i = 0; i < DIGITS; i++)
        digits[i * LANES + IN_GROUP] = 0;
    for (int32_t term = 0; term < a.terms; term += RUN * LANES) {
        uint64_t left[RUN], right[RUN];
        fetch(a, at.row, term + IN_GROUP, LANES, left);
        fetch(b, at.column, term + IN_GROUP, LANES, right);
        UNROLLED
            for (int i = 0; i < RUN; i++) {
                const struct term x = unpack(left[i], a.type), y = unpack(right[i], b.type);
                if (x.exponent == NOT_FINITE || y.exponent == NOT_FINITE)
                    saw |= special_product(x, y);
                else
                    add_product(digits + IN_GROUP, LANES, x, y);
            }
    }
    seen[IN_GROUP] = saw;
    BARRIER();
    for (int i = IN_GROUP; i < DIGITS; i += LANES) {
        int64_t sum = 0;
        for (int lane = 0; lane < LANES; lane++)
            sum += digits[i * LANES + (lane + IN_GROUP) % LANES];
        total[i] = sum;
    }
    BARRIER();
    if (!IN_GROUP) {
        for (int lane = 1; lane < LANES; lane++)
            saw |= seen[lane];
        store(rounded_digits(total, digits, saw, mode), mode, at.place, high, low);
    }
}
