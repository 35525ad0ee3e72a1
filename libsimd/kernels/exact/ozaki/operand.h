/* An operand of an exact product as lines of terms: the rows of A, or the columns of B. */
#ifndef FS_KERNELS_OZAKI_OPERAND_H
#define FS_KERNELS_OZAKI_OPERAND_H

#include "base/sizes.h"

#include <stdbool.h>

/* The name, and the C type of a real number or of one part of a complex one. */
#define FS_ELEMENT_TYPES(X) X(float64, double) X(float32, float) FS_INTEGER_TYPES(X)
#define FS_INTEGER_TYPES(X)                                                                                  \
    X(int64, int64_t)                                                                                        \
    X(uint64, uint64_t)                                                                                      \
    X(int32, int32_t)                                                                                        \
    X(uint32, uint32_t)                                                                                      \
    X(int16, int16_t)                                                                                        \
    X(uint16, uint16_t)                                                                                      \
    X(int8, int8_t)                                                                                          \
    X(uint8, uint8_t)

#define FS_ELEMENT_ENUMERATOR(name, type) FS_ELEMENT_##name,
enum fs_element { FS_ELEMENT_TYPES(FS_ELEMENT_ENUMERATOR) };

/* A complex product is a real one with twice the terms and twice the columns. x + iy is the terms (x, y)
 * in a row of A, and in B the terms (x, -y) of one line and (y, x) of the next. */
enum fs_ozaki_form { FS_AS_REALS, FS_AS_PAIRS, FS_AS_ROTATIONS };

struct fs_ozaki_operand {
    const uint8_t *data;
    ptrdiff_t line_stride, term_stride, batch_stride; /* between stored elements */
    size_t lines, terms;                              /* of the real product */
    enum fs_element element;
    enum fs_ozaki_form form;
    bool complex;       /* if not, y is 0 */
    bool has_remainder; /* it holds 64-bit integers that must not be rounded */
    double *factors;    /* by which each term of every line is multiplied, or NULL: see balance.c */
};

size_t fs_element_bytes(enum fs_element element);

FS_INLINE size_t fs_distance(ptrdiff_t stride) { return stride < 0 ? -(size_t)stride : (size_t)stride; }

FS_INLINE bool fs_lines_are_adjacent(const struct fs_ozaki_operand *operand) {
    return operand->lines > 1 && fs_distance(operand->line_stride) < fs_distance(operand->term_stride);
}

struct fs_range {
    size_t first, count;
};

enum fs_order { FS_BY_TERM, FS_BY_LINE }; /* [term][line] or [line][term] */

/* Copies a rectangle to `to`, with zeros for what lies beyond the operand. A double
 * cannot hold a 64-bit integer, so its low 11 bits go to `rest`, or are rounded if that is NULL. */
void fs_ozaki_gather(const struct fs_ozaki_operand *operand, struct fs_range lines, struct fs_range terms,
                     enum fs_order order, double *to, double *rest);

/* The same as int64 or uint64, of real integers. */
void fs_ozaki_gather_integers(const struct fs_ozaki_operand *operand, struct fs_range lines,
                              struct fs_range terms, enum fs_order order, void *to);

#endif
