/* ozaki_residues on vectors. With x = high 2^50 + low, the number high (2^50 mod m) + low is congruent to x
 * and at most 2^50. So every step is exact in a double, fused or not, and the rounded quotient is the
 * nearest one. */

enum { CHAINS = DOUBLES == 8 ? 2 : 4 }; /* a residue is five dependent steps, so several go side by side */

struct stage {
    double values[FS_OZAKI_STAGE], rest[FS_OZAKI_STAGE];
    double high[FS_OZAKI_STAGE], low[FS_OZAKI_STAGE]; /* [vector of words][part] */
    double scales[2][FS_OZAKI_PANEL];
    int64_t finite[FS_OZAKI_PANEL];
};

/* The parts of a word lie `run` values apart. */
INLINE void split_values(struct stage *stage, size_t words, size_t run, int parts, bool has_remainder) {
    for (size_t word = 0; word < words; word += DOUBLES) {
        const size_t lane = word % FS_OZAKI_PANEL, from = (word & -run) * (size_t)parts + (word & (run - 1));
        const vd first = vd_load(stage->scales[0] + lane), second = vd_load(stage->scales[1] + lane);
        const vl finite = (vl)vd_load(stage->finite + lane);
        UNROLLED (part, parts) {
            const size_t at = from + (size_t)part * run, to = word * (size_t)parts + (size_t)part * DOUBLES;
            const vd x = (vd)((vl)vd_load(stage->values + at) & finite) * first * second;
            const vd high = vd_nearest(x * 0x1p-50), low = vd_nearest(x - high * 0x1p50);
            vd_store(stage->high + to, high);
            vd_store(stage->low + to, has_remainder ? low + vd_load(stage->rest + at) : low);
        }
    }
}

/* The parts are joined as one double. Adding half of their range to all but the last undoes the borrows. */
INLINE void reduce_words(const struct stage *stage, size_t words, double modulus, double weight, int parts,
                         bool wide, uint8_t *to) {
    typedef int32_t half __attribute__((vector_size(4 * DOUBLES)));
    typedef uint32_t unsigned_half __attribute__((vector_size(4 * DOUBLES), aligned(1), may_alias));
    const uint32_t bias = parts == 2 ? 0x8000 : 0x808080;
    const vd inverse = vd_splat(1 / modulus), negated = vd_splat(-modulus), magic = vd_splat(0x1.8p52);
    for (size_t word = 0; word < words; word += CHAINS * DOUBLES) {
        vd joined[CHAINS];
        UNROLLED (i, parts) {
            vd x[CHAINS], quotients[CHAINS];
            UNROLLED (c, CHAINS) {
                const size_t at = word * (size_t)parts + (size_t)((c + 1) * parts - 1 - i) * DOUBLES;
                x[c] = vd_load(stage->low + at);
                if (wide)
                    x[c] = vd_multiply_add(vd_load(stage->high + at), vd_splat(weight), x[c]);
            }
            UNROLLED (c, CHAINS) {
                quotients[c] = vd_multiply_add(x[c], inverse, magic);
                PIN(quotients[c]);
            }
            UNROLLED (c, CHAINS) {
                const vd residue = vd_multiply_add(quotients[c] - magic, negated, x[c]);
                joined[c] =
                    i ? vd_multiply_add(joined[c], vd_splat(parts == 2 ? 65536 : 256), residue) : residue;
            }
        }
        UNROLLED (c, CHAINS)
            ((unsigned_half *)(to + 4 * word))[c] =
                ((unsigned_half) __builtin_convertvector(joined[c], half) + bias) ^ bias;
    }
}

/* Returns whether any of the lines needs its high parts. */
INLINE bool take_scales(struct stage *stage, const struct fs_ozaki_side *side, struct fs_range lines) {
    bool wide = false;
    for (size_t lane = 0; lane < FS_OZAKI_PANEL; lane++) {
        const size_t at = fs_min(lines.first + (lane & (lines.count - 1)), side->operand.lines - 1);
        const struct fs_ozaki_line *line = &side->lines[at];
        stage->scales[0][lane] = fs_ozaki_scale(line, 0);
        stage->scales[1][lane] = fs_ozaki_scale(line, 1);
        stage->finite[lane] = line->kind ? 0 : -1;
        wide |= line->width >= FS_LOW_BITS;
    }
    return wide;
}

/* One row of A, or one panel of B. */
INLINE void lines_to_residues(const struct fs_ozaki *z, const struct fs_ozaki_side *side,
                              struct fs_range lines, int parts, size_t offset, struct stage *stage) {
    const bool wide = take_scales(stage, side, lines), has_remainder = wide && side->operand.has_remainder;
    const size_t step = FS_OZAKI_STAGE / (size_t)parts / lines.count;
    for (size_t word = 0; word < z->words; word += step) {
        const size_t count = fs_min(step, z->words - word), words = count * lines.count;
        fs_ozaki_gather(&side->operand, lines,
                        (struct fs_range){z->term + word * (size_t)parts, count * (size_t)parts}, FS_BY_TERM,
                        stage->values, has_remainder ? stage->rest : NULL);
        split_values(stage, words, 16 * lines.count, parts, has_remainder);
        for (size_t i = 0; i < z->moduli.count; i++) {
            uint8_t *to = (uint8_t *)fs_row(side->residues, i) + offset + 4 * word * lines.count;
            if (wide)
                reduce_words(stage, words, z->moduli.each[i], z->moduli.high_weight[i], parts, true, to);
            else
                reduce_words(stage, words, z->moduli.each[i], 0, parts, false, to);
        }
    }
}

INLINE void make_residues(const struct fs_ozaki *z, size_t first, size_t last, int parts,
                          struct stage *stage) {
    const size_t of_a = fs_ozaki_panels(z->a.block.count);
    for (size_t item = first; item < last; item++) {
        const struct fs_ozaki_side *side = item < of_a ? &z->a : &z->b;
        const size_t begin = (item < of_a ? item : item - of_a) * FS_OZAKI_PANEL,
                     end = fs_min(begin + FS_OZAKI_PANEL, side->block.count),
                     step = item < of_a ? 1 : FS_OZAKI_PANEL;
        for (size_t line = begin; line < end; line += step)
            lines_to_residues(z, side, (struct fs_range){side->block.first + line, step}, parts,
                              line / step * side->stride, stage);
    }
}

KERNEL void residues_int16(FS_KERNEL_PARAMETERS) { make_residues(args->more, first, last, 2, scratch); }
KERNEL void residues_int8(FS_KERNEL_PARAMETERS) { make_residues(args->more, first, last, 4, scratch); }
