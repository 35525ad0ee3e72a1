/* From operands to residues. The units and the count of lost terms define "fp64", so they must be those of
 * libsimd/kernels/exact/ozaki/scaling.c. */

/* A group takes TILE lines, with TILE items for each. Neighbouring items read neighbouring memory. */
FUNCTION int line_in_tile(int32_t type) { return type & ACROSS ? IN_GROUP % TILE : IN_GROUP / TILE; }
FUNCTION int slot_in_line(int32_t type) { return type & ACROSS ? IN_GROUP / TILE : IN_GROUP % TILE; }

struct line_stats {
    uint64_t sum;   /* of the biased exponents, and later of the squares */
    int32_t count;  /* of the nonzero terms, and later of the lost ones */
    int32_t top;    /* every term is below 2^top */
    int32_t lowest; /* the lowest set bit */
    int32_t kind;
};

FUNCTION struct line_stats empty_stats(void) {
    const struct line_stats empty = {0, 0, -NOT_FINITE, NOT_FINITE, FINITE};
    return empty;
}

FUNCTION struct line_stats merged(IN_SHARED const struct line_stats *slots) {
    struct line_stats all = empty_stats();
    for (int i = 0; i < TILE; i++) {
        all.sum += slots[i].sum;
        all.count += slots[i].count;
        all.top = larger(all.top, slots[i].top);
        all.lowest = smaller(all.lowest, slots[i].lowest);
        all.kind |= slots[i].kind;
    }
    return all;
}

FUNCTION int top_of(struct term x) { return x.exponent + 64 - leading_zeros64(x.mantissa); }
FUNCTION int lowest_bit_of(struct term x) {
    return x.exponent + 63 - leading_zeros64(x.mantissa & (0 - x.mantissa));
}

FUNCTION int unit_for(struct line_stats found, int32_t mode) {
    int mean = 0; /* a bit at a time, since a GPU has no instruction that divides */
    for (int bit = 1024; bit; bit /= 2)
        mean += (uint64_t)(mean + bit) * (uint32_t)found.count <= found.sum ? bit : 0;
    const int typical = mean - 1023, finest = larger(found.lowest, found.top - 88);
    if (mode == ROUNDED || mode == SINGLE)
        return larger(finest, typical - (mode == SINGLE ? 34 : 63));
    if (mode == FP64)
        return larger(finest, smaller(found.top - 55, typical - 51));
    return mode == INTEGERS ? 0 : finest;
}

/* Whether a term counts as lost: it is no multiple of 2^unit, and its magnitude in those units is below the
 * double whose bits are `least_kept`. */
FUNCTION int is_lost(struct term x, int unit, uint64_t least_kept) {
    const uint64_t fraction = x.mantissa << leading_zeros64(x.mantissa) << 1 >> 12;
    return lowest_bit_of(x) < unit &&
           ((uint64_t)larger(top_of(x) - unit + 1022, 0) << 52 | fraction) < least_kept;
}

KERNEL scan(OPERAND(x), int32_t count, int32_t mode, double least_kept, GLOBAL struct line *lines) {
    SHARED struct line_stats first_pass[TILE * TILE], second_pass[TILE * TILE];
    const struct operand x = AS_STRUCT(x);
    const int slot = slot_in_line(x.type), slots = line_in_tile(x.type) * TILE;
    const int32_t number = GROUP * TILE + line_in_tile(x.type), at = number < count ? number : -1;
    uint64_t raw[RUN];

    struct line_stats found = empty_stats();
    for (int32_t term = slot; term < x.terms; term += SPAN) {
        fetch(x, at, term, TILE, raw);
        UNROLLED
            for (int i = 0; i < RUN; i++) {
                const struct term each = unpack(raw[i], x.type);
                if (each.exponent == NOT_FINITE) {
                    found.kind |= each.mantissa ? HAS_NAN : HAS_INFINITY;
                } else if (each.mantissa) {
                    found.sum += larger(top_of(each) + 1022, 0);
                    found.count++;
                    found.top = larger(found.top, top_of(each));
                    found.lowest = smaller(found.lowest, lowest_bit_of(each));
                }
            }
    }
    first_pass[slots + slot] = found;
    BARRIER();
    const struct line_stats all = merged(first_pass + slots);
    const int scales = all.count && all.kind == FINITE, unit = scales ? unit_for(all, mode) : 0;

    found = empty_stats();
    for (int32_t term = slot; scales && term < x.terms; term += SPAN) {
        fetch(x, at, term, TILE, raw);
        UNROLLED
            for (int i = 0; i < RUN; i++) {
                const struct term each = unpack(raw[i], x.type);
                if (each.mantissa) {
                    const uint32_t above =
                        (uint32_t)shifted(each.mantissa, each.exponent + NORM_BITS - all.top) + 1;
                    found.sum += above * above;
                    found.count += is_lost(each, unit, double_bits(least_kept));
                }
            }
    }
    second_pass[slots + slot] = found;
    BARRIER();
    if (at >= 0 && !slot) {
        found = merged(second_pass + slots);
        const struct line line = {found.sum, found.count, unit, scales ? all.top - unit : 0, all.kind};
        lines[at] = line;
    }
}

/* A scaled integer is cut into pieces, each with its sign. */
FUNCTION void split_into_pieces(struct term x, int unit, int32_t *pieces) {
    x = in_whole_units(x, unit);
    const struct wide value = widened(x.mantissa, x.exponent - unit);
    UNROLLED
        for (int i = 0; i < PIECES; i++) {
            const int32_t piece = (int32_t)(shifted(value.words[0], -PIECE_BITS * i) |
                                            shifted(value.words[1], 64 - PIECE_BITS * i)) &
                                  ((1 << PIECE_BITS) - 1);
            pieces[i] = x.negative ? -piece : piece;
        }
}

/* For integers up to 16 in magnitude. */
FUNCTION uint64_t e4m3_of(int32_t integer) {
    const uint32_t bits = float_bits((float)integer);
    return integer ? (bits >> 24 & 0x80) | ((bits >> 20 & 0x7ff) - ((127 - 7) << 3)) : 0;
}

/* The three planes of libsimd/kernels/exact/ozaki/e4m3.h. */
FUNCTION void store_fp8(const int32_t *residues, GLOBAL const struct modulus *modulus, int of_b,
                        GLOBAL uint64_t *to, int64_t plane) {
    const int base = modulus->base, square = base != 16, nudge = square ? base / 2 : base - 1;
    uint64_t highs = 0, lows = 0, thirds = 0;
    UNROLLED
        for (int i = 0; i < RUN; i++) {
            const int32_t r = residues[i], size = (larger(r, -r) + nudge) * modulus->base_reciprocal >> 16;
            const int32_t high = r < 0 ? -size : size, low = r - high * base;
            highs |= e4m3_of(high) << 8 * i;
            lows |= e4m3_of(low) << 8 * i;
            thirds |= e4m3_of(square ? low : high + low) << 8 * i;
        }
    to[0] = square && of_b ? lows : highs;
    to[plane] = square && of_b ? highs : lows;
    to[2 * plane] = thirds;
}

/* A group reads TILE lines of SPAN terms once, transposes them in shared memory, and writes them modulo every
 * modulus as [plane][matrix][line][term], padded with zeros. An item stores 8 bytes, and a line's items 128.
 *
 * The fractional part of integer / modulus is a sum of piece * fraction that wraps at 2^32. Its error is
 * below 2^20, so that times a modulus below 2^11 rounds to the centred residue. */
KERNEL decompose(OPERAND(x), GLOBAL const struct line *RESTRICT lines, int32_t first_matrix,
                 int32_t first_line, int32_t first_term, int32_t block_lines, int32_t chunk,
                 GLOBAL const struct modulus *RESTRICT moduli, int32_t count, int32_t fp8, int32_t widest,
                 GLOBAL uint64_t *RESTRICT planes, int64_t plane) {
    enum { PITCH = TILE * (RUN + 1) + 1 }; /* odd steps spread both directions over the banks */
    SHARED uint64_t tile[TILE * PITCH];
    const struct operand x = AS_STRUCT(x);
    const uint32_t spans = chunk / SPAN, span = GROUP % spans, top = GROUP / spans * TILE;
    const int32_t matrix = first_matrix + top / block_lines, line = first_line + top % block_lines;

    const int read = line_in_tile(x.type), slot = slot_in_line(x.type);
    uint64_t raw[RUN];
    fetch(x, line + read < x.lines ? matrix * x.lines + line + read : -1, first_term + span * SPAN + slot,
          TILE, raw);
    UNROLLED
        for (int i = 0; i < RUN; i++) {
            const int term = slot + i * TILE;
            tile[read * PITCH + term + term / RUN] = raw[i];
        }
    BARRIER();

    const int own = IN_GROUP / TILE, run = IN_GROUP % TILE;
    GLOBAL const struct line *scaling = lines + matrix * x.lines + (line + own < x.lines ? line + own : 0);
    int32_t pieces[RUN][PIECES];
    UNROLLED
        for (int i = 0; i < RUN; i++) {
            const uint64_t bits = scaling->width ? tile[own * PITCH + run * (RUN + 1) + i] : 0;
            split_into_pieces(unpack(bits, x.type), scaling->unit, pieces[i]);
        }

    GLOBAL uint64_t *to = planes + ((int64_t)(top + own) * spans + span) * TILE + run;
    for (GLOBAL const struct modulus *modulus = moduli; modulus < moduli + count; modulus++) {
        uint32_t fractions[RUN] = {0};
        UNROLLED
            for (int piece = 0; piece < PIECES; piece++) {
                if (piece < 3 || widest > 3 * PIECE_BITS) {
                    UNROLLED
                        for (int i = 0; i < RUN; i++) {
                            fractions[i] += pieces[i][piece] * modulus->fractions[piece];
                        }
                }
            }
        int32_t residues[RUN];
        uint64_t bytes = 0;
        UNROLLED
            for (int i = 0; i < RUN; i++) {
                residues[i] = rounded_high((int32_t)fractions[i], modulus->value);
                bytes |= (uint64_t)(uint8_t)residues[i] << 8 * i;
            }
        if (fp8)
            store_fp8(residues, modulus, (x.type & IS_B) != 0, to, plane);
        else
            *to = bytes;
        to += fp8 ? 3 * plane : plane;
    }
}
