/* ozaki_rebuild on vectors. Garner's algorithm, which the reference follows, takes count^2 / 2 dependent
 * steps. Here the same integer is the sum of residue times basis less a multiple of the moduli's product:
 * count steps for each 36-bit limb, all exact in doubles, since 18 residues of 12 bits add 16 bits. */

enum { SPAN_VECTORS = FS_OZAKI_SPAN / DOUBLES };

struct span_of_lines {
    double lost[FS_OZAKI_SPAN], peak[FS_OZAKI_SPAN], unit[FS_OZAKI_SPAN];
    uint32_t present, special;
};

struct workspace {
    double residues[FS_MAX_MODULI][FS_OZAKI_SPAN], limbs[FS_MAX_LIMBS][FS_OZAKI_SPAN];
    double results[2][FS_OZAKI_SPAN];
    struct span_of_lines spans[];
};

INLINE void take_columns(const struct fs_ozaki *z, size_t span, struct span_of_lines *to) {
    *to = (struct span_of_lines){0};
    for (size_t i = 0; i < fs_min(FS_OZAKI_SPAN, z->b.block.count - span * FS_OZAKI_SPAN); i++) {
        const struct fs_ozaki_line *line = &z->b.lines[z->b.block.first + span * FS_OZAKI_SPAN + i];
        to->lost[i] = line->lost;
        to->peak[i] = fs_ozaki_peak(line);
        to->unit[i] = line->unit;
        to->present |= UINT32_C(1) << i;
        to->special |= (uint32_t)(line->kind != FS_FINITE) << i;
    }
}

/* Leaves limbs of either sign that do not overlap: each is at most half of the next one's step. */
INLINE void make_limbs(const struct fs_ozaki *z, size_t offset, struct workspace *ws) {
    const struct fs_moduli *moduli = &z->moduli;
    for (size_t i = 0; i < moduli->count; i++) {
        const int16_t *restrict from = (const int16_t *)((uint8_t *)fs_row(z->sums, i) + offset);
        double *restrict to = ws->residues[i];
        __builtin_prefetch(from + 4 * FS_OZAKI_SPAN);
        for (int lane = 0; lane < FS_OZAKI_SPAN; lane++)
            to[lane] = from[lane];
    }
    for (size_t limb = 0; limb < moduli->limbs; limb++) {
        vd sums[SPAN_VECTORS] = {0};
        for (size_t i = 0; i < moduli->count; i++)
            UNROLLED (v, SPAN_VECTORS)
                sums[v] = vd_multiply_add(vd_load(ws->residues[i] + v * DOUBLES),
                                          vd_splat(moduli->basis[limb][i]), sums[v]);
        UNROLLED (v, SPAN_VECTORS)
            vd_store(ws->limbs[limb] + v * DOUBLES, sums[v]);
    }
    const double inverse = -1 / moduli->rough_product;
    for (int at = 0; at < FS_OZAKI_SPAN; at += DOUBLES) {
        vd rough = {0}, carry = {0}, magic = vd_splat(0x1.8p88);
        for (size_t limb = 0; limb < moduli->limbs; limb++)
            rough += vd_load(ws->limbs[limb] + at);
        const vd quotient = vd_nearest(rough * inverse);
        for (size_t limb = 0; limb < moduli->limbs; limb++, magic *= 0x1p36) {
            const vd x =
                vd_multiply_add(quotient, vd_splat(moduli->product[limb]), vd_load(ws->limbs[limb] + at)) +
                carry;
            carry = x + magic - magic; /* 0 at the top, since the sum is below half of the product */
            vd_store(ws->limbs[limb] + at, x - carry);
        }
    }
}

/* Adds x to *sum, and returns what rounding left out. */
INLINE vd add_exactly(vd *sum, vd x) {
    const vd before = *sum, part = (*sum += x) - before;
    return (before - (*sum - part)) + (x - part);
}

/* The same, if the sum's last bit is not below x's. */
INLINE vd add_smaller(vd *sum, vd x) {
    const vd before = *sum;
    return x - ((*sum += x) - before);
}

/* high + low, if it is the same for every low within `uncertainty`. Else the lane is set in `*undecided`. */
INLINE vd round_checked(vd high, vd low, vd uncertainty, vl *undecided) {
    const vd margin = (vd)((vl)(uncertainty * 0x1.0001p0 + vd_abs(low) * 0x1p-51) & (uncertainty != 0));
    const vd above = high + (low + margin);
    *undecided |= above != high + (low - margin);
    return above;
}

/* x 2^exponent. The lane is undecided if that is not 0 or well within the normal range. */
INLINE vd scale_checked(vd x, vd exponent, vl *undecided) {
    const vd biased = (vd)((vlu)vd_abs(x) >> 52 | (vlu)vd_splat(0x1p52)) - 0x1p52 + exponent;
    const vl nonzero = x != 0;
    *undecided |= nonzero & ((biased < 2) | (biased > 2046));
    return (vd)((vl)((vlu)x + ((vlu)(exponent + 0x1.8p52) << 52)) & nonzero);
}

INLINE vl lane_bits(int at) {
    static const int64_t bits[] = {1, 2, 4, 8, 16, 32, 64, 128};
    return (vl)vd_load(bits) << at;
}

INLINE uint32_t join_bits(vl bits) {
    uint32_t all = 0;
    UNROLLED (lane, DOUBLES)
        all |= (uint32_t)bits[lane];
    return all;
}

/* Returns the lanes that are undecided. */
INLINE uint32_t round_floats(const struct fs_ozaki *z, enum fs_ozaki_mode mode,
                             const struct fs_ozaki_line *row, const struct span_of_lines *columns,
                             struct workspace *ws) {
    const double lost = row->lost, peak = fs_ozaki_peak(row), ratio = fs_ozaki_fp64_ratio(z->a.operand.terms);
    vl unsure_bits = {0};
    for (int at = 0; at < FS_OZAKI_SPAN; at += DOUBLES) {
        const vd error =
            (lost * vd_load(columns->peak + at) + peak * vd_load(columns->lost + at)) * 0x1.0001p-1;
        const vd exponent = vd_load(columns->unit + at) + (double)row->unit;
        vd high = vd_load(ws->limbs[z->moduli.limbs - 1] + at), low = {0}, lowest = {0};
        vd uncertainty = mode == FS_FP64 ? (vd){0} : error;
        for (size_t limb = z->moduli.limbs - 1; limb--;) {
            const vd left = add_exactly(&low, add_smaller(&high, vd_load(ws->limbs[limb] + at)));
            uncertainty += vd_abs(mode == FS_DOUBLE_DOUBLE ? add_exactly(&lowest, left) : left);
        }

        vl undecided = {0};
        if (mode == FS_SINGLE) {
            /* If both ends round to one float, so does all between them. Its exponent fits a double's. */
            const vd spread = uncertainty + vd_abs(low),
                     factor = (vd)((vlu)(exponent + (0x1.8p52 + 1023)) << 52);
            const vd margin = (vd)((vl)(spread * 2 + vd_abs(high) * 0x1p-51) & (spread != 0));
            float ends[2][DOUBLES];
            vd_store_f32(ends[0], (high + margin) * factor);
            vd_store_f32(ends[1], (high - margin) * factor);
            const vd above = vd_load_f32(ends[0]), below = vd_load_f32(ends[1]);
            undecided = (vl)above != (vl)below;
            vd_store(ws->results[0] + at, above);
        } else {
            const vd result = round_checked(high, low, uncertainty + vd_abs(lowest), &undecided);
            const vd scaled = scale_checked(result, exponent, &undecided);
            vd_store(ws->results[0] + at, (vd)((vl)scaled | undecided)); /* a NaN */
            if (mode == FS_DOUBLE_DOUBLE) {
                const vd rest = round_checked(high - result + low, lowest, uncertainty, &undecided);
                vd_store(ws->results[1] + at, scale_checked(rest, exponent, &undecided));
            }
            if (mode == FS_FP64)
                undecided |= vd_abs(result) < error * ratio;
        }
        unsure_bits |= undecided & lane_bits(at);
    }
    return join_bits(unsure_bits);
}

/* Modulo 2^64 the limbs add up to the right int64, if the sum fits one. Sums near the limit stay pending. */
INLINE uint32_t join_int64(const struct fs_ozaki *z, struct workspace *ws) {
    const vlu magic = (vlu)vd_splat(0x1.8p52);
    vl unsure_bits = {0};
    for (int at = 0; at < FS_OZAKI_SPAN; at += DOUBLES) {
        vd rough = {0};
        for (size_t limb = z->moduli.limbs; limb--;)
            rough += vd_load(ws->limbs[limb] + at);
        vlu sum = (vlu)(vd_load(ws->limbs[0] + at) + 0x1.8p52) - magic;
        if (z->moduli.limbs > 1)
            sum += (vlu)(vd_load(ws->limbs[1] + at) + 0x1.8p88) << FS_LIMB_BITS;
        vd_store(ws->results[0] + at, (vd)sum);
        unsure_bits |= (vd_abs(rough) >= 0x1p63) & lane_bits(at);
    }
    return join_bits(unsure_bits);
}

INLINE void store_int192(const struct fs_ozaki *z, const struct workspace *ws, size_t count, uint8_t *to) {
    for (size_t lane = 0; lane < count; lane++) {
        struct fs_int192 sum = {0};
        for (size_t limb = z->moduli.limbs; limb--;) {
            sum.high = sum.high << FS_LIMB_BITS | (uint64_t)(sum.low >> (128 - FS_LIMB_BITS));
            sum.low <<= FS_LIMB_BITS;
            fs_int192_add(&sum, (int64_t)(ws->limbs[limb][lane] * fs_ozaki_power(-FS_LIMB_BITS * (int)limb)));
        }
        fs_int192_store(&sum, to + lane * fs_ozaki_result_bytes(FS_INT192));
    }
}

INLINE void store_doubles(uint8_t *to, const double *from, size_t count) {
    if (count < FS_OZAKI_SPAN)
        memcpy(to, from, count * sizeof *from);
    else
        UNROLLED (v, SPAN_VECTORS)
            vd_store(to + v * sizeof(vd), vd_load(from + v * DOUBLES));
}

/* Returns the lanes that stay pending. */
INLINE uint32_t rebuild_span(const struct fs_ozaki *z, size_t row, size_t span, struct workspace *ws) {
    const struct fs_ozaki_line *line = &z->a.lines[row];
    const struct span_of_lines *columns = &ws->spans[span];
    const size_t column = z->b.block.first + span * FS_OZAKI_SPAN,
                 count = fs_min(FS_OZAKI_SPAN, z->b.block.count - span * FS_OZAKI_SPAN);
    const size_t place = fs_ozaki_place(z, row, column);
    uint32_t pending = 0;
    switch (z->mode) {
    case FS_INT192:
        store_int192(z, ws, count, z->out + place);
        return 0;
    case FS_INT64:
        pending = join_int64(z, ws);
        break;
    case FS_SINGLE:
        pending = round_floats(z, FS_SINGLE, line, columns, ws);
        for (size_t lane = 0; lane < count; lane++)
            ((fs_f32 *)(z->out + place))[lane] = (float)ws->results[0][lane];
        break;
    case FS_DOUBLE_DOUBLE:
        pending = round_floats(z, FS_DOUBLE_DOUBLE, line, columns, ws);
        store_doubles(z->low + place, ws->results[1], count);
        break;
    default:
        pending = round_floats(z, z->mode == FS_FP64 ? FS_FP64 : FS_ROUNDED, line, columns, ws);
    }
    if (z->mode != FS_SINGLE)
        store_doubles(z->out + place, ws->results[0], count);
    return (pending | (line->kind ? UINT32_MAX : columns->special)) & columns->present;
}

KERNEL void rebuild(FS_KERNEL_PARAMETERS) {
    const struct fs_ozaki *z = args->more;
    const size_t spans = fs_ozaki_spans(z);
    struct workspace *ws = scratch;
    for (size_t span = 0; span < spans; span++)
        take_columns(z, span, &ws->spans[span]);
    for (size_t row = first; row < last; row++)
        for (size_t span = 0; span < spans; span++) {
            make_limbs(z, row * z->sum_stride + span * FS_OZAKI_SPAN * sizeof(int16_t), ws);
            z->pending[row * spans + span] = rebuild_span(z, z->a.block.first + row, span, ws);
        }
}
