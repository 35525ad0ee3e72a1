/* Rows of floats that tell a right kernel from a nearly right one. */
#include "kernels/scalar_math.h"
#include "cases/values.h"

#define SIGN 0x80000000u

enum style { PLAIN, LEVEL, HALVES, BROAD, TINY, VAST, EDGES, POISONED, ANY_BITS };

float fs_draw_float(uint64_t *random, int least, int most) {
    uint64_t bits = fs_random(random);
    uint32_t exponent = (uint32_t)(127 + least) + (uint32_t)(bits >> 32) % (uint32_t)(most - least + 1);
    return float_of(((uint32_t)bits & 0x807fffff) | exponent << 23);
}

static float with_any_sign(uint64_t *random, float x) {
    return float_of(bits_of(x) ^ ((uint32_t)fs_random(random) & SIGN));
}

static void fill(uint64_t *random, fs_f32 *row, size_t count, int least, int most) {
    for (size_t i = 0; i < count; i++)
        row[i] = fs_draw_float(random, least, most);
}

static void sprinkle(uint64_t *random, fs_f32 *row, size_t count, size_t times, const float *values,
                     size_t value_count) {
    while (times--) {
        float value = values[fs_between(random, 0, value_count - 1)];
        value = with_any_sign(random, value);
        row[fs_between(random, 0, count - 1)] = value;
    }
}

/* One magnitude, so that every activation code is 127 or -127, and a sign that lasts for whole blocks. */
static void fill_level(uint64_t *random, fs_f32 *row, size_t count) {
    static const size_t runs[] = {16, 32, 256, 256};
    const size_t run = FS_PICK(random, runs);
    float level = fs_draw_float(random, -2, 2);
    for (size_t i = 0; i < count; i++)
        row[i] = level = i % run ? level : with_any_sign(random, level);
}

/* A peak of 127 or 8 in every block makes its scale 1, so that halves are ties for 8 or 4 bits. */
static void fill_halves(uint64_t *random, fs_f32 *row, size_t count) {
    const size_t peak = fs_one_in(random, 3) ? 8 : 127;
    for (size_t i = 0; i < count; i++) {
        size_t halves = i % 16 == 5 ? 2 * peak : fs_between(random, 0, 2 * peak);
        row[i] = with_any_sign(random, (float)halves / 2);
    }
}

/* All of float16's range and a little more, often midway between two float16 or two bfloat16. */
static void fill_broad(uint64_t *random, fs_f32 *row, size_t count) {
    static const uint32_t dropped[] = {0, 0, 0x0fff, 0x7fff, 0xfffff};
    for (size_t i = 0; i < count; i++) {
        uint32_t bits = bits_of(fs_draw_float(random, -27, 16));
        row[i] = float_of(bits & ~FS_PICK(random, dropped));
    }
}

static void fill_in_style(uint64_t *random, enum style style, fs_f32 *row, size_t count) {
    static const float small[] = {0, 0, 0x1p-149f, 0x1.8p-130f, 0x1p-126f};
    /* Where float16, the exponential and float32 itself end. */
    static const float edges[] = {0x1p-25f, 0x1p-24f, 0x1p-14f, 65504, 65520,          87,
                                  87.5f,    88.5f,    89,       104,   0x1.fffffep127f};
    static const float poisons[] = {__builtin_inff(), __builtin_nanf(""), __builtin_nanf("0x3fffff")};
    switch (style) {
    case LEVEL:
        fill_level(random, row, count);
        break;
    case HALVES:
        fill_halves(random, row, count);
        break;
    case BROAD:
        fill_broad(random, row, count);
        break;
    case TINY:
        fill(random, row, count, -127, (int)fs_between(random, 0, 12) - 127);
        break;
    case VAST:
        fill(random, row, count, 50, (int)fs_between(random, 50, 127));
        break;
    case ANY_BITS:
        fill(random, row, count, -127, 128);
        break;
    case PLAIN:
    case EDGES:
    case POISONED:
        fill(random, row, count, -4, 1);
        sprinkle(random, row, count, count / 16, small, FS_COUNT(small));
        sprinkle(random, row, count, style == EDGES ? 4 : 0, edges, FS_COUNT(edges));
        sprinkle(random, row, count, style == POISONED, poisons, FS_COUNT(poisons));
        break;
    }
}

void fs_draw_floats(uint64_t *random, enum fs_distribution distribution, fs_f32 *row, size_t count) {
    static const enum style extreme[] = {LEVEL, LEVEL, LEVEL, HALVES};
    static const enum style special[] = {PLAIN, PLAIN, HALVES, BROAD,    BROAD,    TINY,
                                         VAST,  EDGES, EDGES,  POISONED, POISONED, ANY_BITS};
    if (!count)
        return;
    enum style style = distribution == FS_TYPICAL   ? PLAIN
                       : distribution == FS_EXTREME ? FS_PICK(random, extreme)
                                                    : FS_PICK(random, special);
    fill_in_style(random, style, row, count);
    /* A block of zeros has no scale to divide by. */
    if (distribution == FS_SPECIAL && fs_one_in(random, 4))
        memset(row, 0, fs_min(count / 2, 256) * sizeof *row);
}
