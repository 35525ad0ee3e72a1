#include "kernels/exact/ozaki/operand.h"

#include "kernels/exact/sums/accumulator.h"

enum {
    REST_MASK = (1 << 11) - 1,
    BAND = 8, /* rows that are transposed together: a cache line of doubles, and the ways of most caches */
    ROWS_AHEAD = 16
};

struct axis {
    size_t count;
    ptrdiff_t from; /* bytes */
    size_t to;      /* elements */
};

typedef void copy_function(const uint8_t *from, struct axis outer, struct axis inner, void *to);

#define COPY(name, from_type, to_type, conversion)                                                           \
    static void name(const uint8_t *restrict from, struct axis outer, struct axis inner, void *start) {      \
        typedef from_type unaligned __attribute__((aligned(1)));                                             \
        for (size_t row = 0; row < outer.count; row++) {                                                     \
            const uint8_t *first = from + (ptrdiff_t)row * outer.from;                                       \
            to_type *restrict to = (to_type *)start + row * outer.to;                                        \
            if (inner.from == sizeof(from_type) && inner.to == 1)                                            \
                for (size_t i = 0; i < inner.count; i++)                                                     \
                    to[i] = conversion(((const unaligned *)first)[i]);                                       \
            else                                                                                             \
                for (size_t i = 0; i < inner.count; i++)                                                     \
                    to[i * inner.to] = conversion(*(const unaligned *)(first + (ptrdiff_t)i * inner.from));  \
        }                                                                                                    \
    }

#define AS_DOUBLES(name, type) COPY(name##_as_doubles, type, double, (double))
#define AS_INTEGERS(name, type) COPY(name##_as_integers, type, uint64_t, (uint64_t))
FS_ELEMENT_TYPES(AS_DOUBLES)
FS_INTEGER_TYPES(AS_INTEGERS)

#define DOUBLES_ROW(name, type) name##_as_doubles,
#define INTEGERS_ROW(name, type) [FS_ELEMENT_##name] = name##_as_integers,
#define BYTES_ROW(name, type) sizeof(type),
static copy_function *const as_doubles[] = {FS_ELEMENT_TYPES(DOUBLES_ROW)};
static copy_function *const as_integers[] = {FS_INTEGER_TYPES(INTEGERS_ROW)};
static const size_t element_bytes[] = {FS_ELEMENT_TYPES(BYTES_ROW)};

size_t fs_element_bytes(enum fs_element element) { return element_bytes[element]; }

/* Goes through the source in its own order, a band of its rows at a time. */
static void copy(copy_function *function, const uint8_t *from, struct axis lines, struct axis terms,
                 double *to) {
    const bool by_line = lines.count == 1 || fs_distance(terms.from) < fs_distance(lines.from);
    const struct axis rows = by_line ? lines : terms, along = by_line ? terms : lines;
    const size_t row_bytes = along.count * fs_min(fs_distance(along.from), FS_LINE);
    for (size_t row = 0; row < rows.count; row += BAND) {
        const struct axis band = {fs_min(rows.count - row, BAND), rows.from, rows.to};
        const uint8_t *first = from + (ptrdiff_t)row * rows.from;
        /* The hardware prefetcher does not follow a stride of a page or more. */
        for (size_t i = 0; !by_line && fs_distance(rows.from) > row_bytes && i < band.count; i++)
            for (size_t at = 0; at <= row_bytes; at += FS_LINE)
                __builtin_prefetch(
                    (const void *)((uintptr_t)first + (size_t)rows.from * (ROWS_AHEAD + i) + at), 0, 2);
        if (band.count > 1 && band.to < along.to)
            function(first, along, band, to + row * rows.to);
        else
            function(first, band, along, to + row * rows.to);
    }
}

/* How many of range.first + offset, and every `step`th number after it, are in the range and below `end`. A
 * step is 1 or 2. */
static size_t present(struct fs_range range, size_t end, size_t offset, size_t step) {
    const size_t last = fs_min(range.first + range.count, end);
    return range.first + offset < last ? (last - range.first - offset + step - 1) >> (step - 1) : 0;
}

static void gather(copy_function *function, const struct fs_ozaki_operand *operand, struct fs_range lines,
                   struct fs_range terms, enum fs_order order, double *to) {
    const size_t next_line = order == FS_BY_LINE ? terms.count : 1,
                 next_term = order == FS_BY_LINE ? 1 : lines.count;
    const size_t line_step = operand->form == FS_AS_ROTATIONS ? 2 : 1,
                 term_step = operand->form == FS_AS_REALS ? 1 : 2;
    if (lines.first + lines.count > operand->lines || terms.first + terms.count > operand->terms ||
        (term_step == 2 && !operand->complex))
        memset(to, 0, lines.count * terms.count * sizeof *to);
    for (size_t l = 0; l < line_step; l++)
        for (size_t t = 0; t < term_step; t++) {
            const size_t line = lines.first + l, term = terms.first + t, at = t * next_term + l * next_line;
            const struct axis across = {present(lines, operand->lines, l, line_step), operand->line_stride,
                                        line_step * next_line};
            const struct axis along = {present(terms, operand->terms, t, term_step), operand->term_stride,
                                       term_step * next_term};
            const size_t part = (line & (line_step - 1)) ^ (term & (term_step - 1));
            if (!across.count || !along.count || (part && !operand->complex))
                continue;
            copy(function,
                 operand->data + (ptrdiff_t)(line >> (line_step - 1)) * across.from +
                     (ptrdiff_t)(term >> (term_step - 1)) * along.from +
                     part * element_bytes[operand->element],
                 across, along, to + at);
            if (line_step == 2 && part && term % 2)
                for (size_t i = 0; i < along.count; i++)
                    for (size_t j = 0; j < across.count; j++)
                        to[at + i * along.to + j * across.to] *= -1;
        }
}

void fs_ozaki_gather_integers(const struct fs_ozaki_operand *operand, struct fs_range lines,
                              struct fs_range terms, enum fs_order order, void *to) {
    gather(as_integers[operand->element], operand, lines, terms, order, to);
}

/* For an integer that a double holds. Unlike a cast, this has a vector form on every instruction set. */
static double exactly(uint64_t bits, bool is_signed) {
    const uint64_t two_to_52 = UINT64_C(0x433) << 52, two_to_84 = UINT64_C(0x453) << 52;
    const double upper = fs_double_of_bits(two_to_84 | (bits >> 32 ^ (uint64_t)is_signed << 31));
    return upper - (0x1p84 + 0x1p52 + (is_signed ? 0x1p63 : 0)) +
           fs_double_of_bits(two_to_52 | (uint32_t)bits);
}

static void apply_factors(const struct fs_ozaki_operand *operand, size_t lines, struct fs_range terms,
                          enum fs_order order, double *restrict to) {
    const size_t count = present(terms, operand->terms, 0, 1);
    if (order == FS_BY_LINE || lines == 1)
        for (size_t line = 0; line < lines; line++)
            for (size_t term = 0; term < count; term++)
                to[line * terms.count + term] *= operand->factors[terms.first + term];
    else
        for (size_t term = 0; term < count; term++)
            for (size_t line = 0; line < lines; line++)
                to[term * lines + line] *= operand->factors[terms.first + term];
}

void fs_ozaki_gather(const struct fs_ozaki_operand *operand, struct fs_range lines, struct fs_range terms,
                     enum fs_order order, double *restrict to, double *restrict rest) {
    const bool is_signed = operand->element == FS_ELEMENT_int64;
    gather((rest ? as_integers : as_doubles)[operand->element], operand, lines, terms, order, to);
    if (operand->factors)
        apply_factors(operand, lines.count, terms, order, to);
    for (size_t i = 0; rest && i < lines.count * terms.count; i++) {
        const uint64_t bits = fs_bits_of_double(to[i]);
        rest[i] = exactly(bits & REST_MASK, false);
        to[i] = exactly(bits & ~(uint64_t)REST_MASK, is_signed);
    }
}
