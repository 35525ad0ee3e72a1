#include "verify/exact.h"

#include "kernels/exact/sums/sparse.h"
#include "kernels/exact/sums/stencil.h"

enum { DOUBLE = 8 };

/* The numbers of cases that aim at one weakness each. */
enum { UNDERFLOWING_TIES = 2, TIES = 3, STEPS = 4, SINGLE_TIES = 11 };

/* ---- Inputs ---- */

/* Of either sign, with `bits` significant bits. An exponent of -1023 gives subnormals. */
static double draw_double(uint64_t *random, int least, int most, int bits) {
    const uint64_t exponent = fs_between(random, (size_t)(least + 1023), (size_t)(most + 1023));
    const uint64_t kept = UINT64_C(0x800fffffffffffff) >> (53 - bits) << (53 - bits);
    return fs_double_of_bits((fs_random(random) & kept) | exponent << 52);
}

void fs_draw_doubles(struct fs_case *c, size_t row, void *to, size_t bytes) {
    static const struct style {
        int least, most, bits;
    } tame[] = {{-3, 1, 53}}, extreme[] = {{0, 0, 1}, {0, 1, 2}, {0, 0, 53}, {-28, 0, 1}, {0, 0, 26}},
      wild[] = {{-3, 1, 53},        {-3, 1, 53},      {-60, 60, 53},  {-400, 400, 53},  {-540, -520, 53},
                {-1023, -1020, 53}, {1020, 1023, 53}, {500, 515, 53}, {-1023, 1023, 53}};
    static const double rare[] = {0, -0.0, __builtin_inf(), -__builtin_inf(), __builtin_nan("")};
    const enum fs_mood mood = c->theme.mood;
    const struct style style = mood == FS_TAME      ? tame[0]
                               : mood == FS_EXTREME ? FS_PICK(&c->random, extreme)
                                                    : FS_PICK(&c->random, wild);
    const size_t count = bytes / DOUBLE;
    fs_f64 *values = to;
    (void)row;
    for (size_t i = 0; i < count; i++)
        values[i] =
            fs_one_in(&c->random, 40) ? 0 : draw_double(&c->random, style.least, style.most, style.bits);
    if (mood != FS_TAME && fs_one_in(&c->random, 3))
        for (size_t i = 1; i < count / 2; i++)
            values[count - i] = -values[i];
    if (mood == FS_WILD && count && fs_one_in(&c->random, 3)) {
        const double value = FS_PICK(&c->random, rare);
        const size_t at = fs_between(&c->random, 0, count - 1);
        for (size_t i = value == 0 ? 0 : at; i < (value == 0 ? count : at + 1); i++)
            values[i] = value;
    }
}

/* Every `columns` values, or else every four, are 1, half its last bit in float64 or float32, and crumbs
 * that break the tie. No error bound decides such a sum, and in some cases the crumbs' halves underflow. */
static void draw_near_ties(struct fs_case *c, size_t row, void *to, size_t bytes) {
    const double crumb = c->number == UNDERFLOWING_TIES ? 0x1p-1074 : 0x1p-115;
    const size_t period = c->columns ? c->columns : 4;
    (void)row;
    for (size_t i = 0; i < bytes / DOUBLE; i++)
        ((fs_f64 *)to)[i] = i % period == 0   ? 1
                            : i % period == 1 ? (c->number == SINGLE_TIES ? 0x1p-24 : 0x1p-53)
                                              : crumb;
}

static void draw_halves(struct fs_case *c, size_t row, void *to, size_t bytes) {
    (void)row;
    for (size_t i = 0; i < bytes / DOUBLE; i++)
        ((fs_f64 *)to)[i] = draw_double(&c->random, -1, -1, 1);
}

/* Long runs of one value, whose rests all have one sign, and which grow, so that no guess of a norm holds. */
static void draw_steps(struct fs_case *c, size_t row, void *to, size_t bytes) {
    const double value = draw_double(&c->random, 0, 0, 53);
    (void)row;
    for (size_t i = 0; i < bytes / DOUBLE; i++)
        ((fs_f64 *)to)[i] = i < bytes / DOUBLE / 2 ? value : value * -0x1p20;
}

static fs_draw_row *drawing_for(const struct fs_case *c, size_t input) {
    if (c->number == UNDERFLOWING_TIES || c->number == TIES || c->number == SINGLE_TIES)
        return input ? draw_halves : draw_near_ties;
    return c->number == STEPS && !input ? draw_steps : fs_draw_doubles;
}

static void draw_floats(struct fs_case *c, size_t row, void *to, size_t bytes) {
    (void)row;
    fs_draw_floats(&c->random, c->theme.mood, to, bytes / 4);
}

/* ---- Shapes ---- */

/* A long one is from `long_from` to twice that. */
static size_t draw_extent(struct fs_case *c, size_t short_most, size_t long_from) {
    return c->theme.length == FS_EMPTY   ? fs_between(&c->random, 0, 1)
           : c->theme.length == FS_SHORT ? fs_between(&c->random, 1, short_most)
                                         : fs_between(&c->random, long_from, 2 * long_from);
}

static void take_doubles(struct fs_case *c, size_t input, size_t count) {
    c->call.in[input] = fs_input(c->call.rows, DOUBLE * count, drawing_for(c, input));
}

/* Of the first `roundings` kinds. */
static void give_results(struct fs_case *c, size_t count, size_t roundings) {
    static const char *const names[] = {"f64", "f32", "double-double"};
    size_t rounding = fs_one_in(&c->random, 2) ? 0 : fs_between(&c->random, 0, roundings - 1);
    if (drawing_for(c, 0) != fs_draw_doubles)
        rounding = c->number == SINGLE_TIES ? fs_min(FS_TO_F32, roundings - 1) : FS_TO_F64;
    c->call.op.rounding = names[rounding];
    c->call.out = fs_output(c->call.rows, count * fs_rounded_bytes((enum fs_rounding)rounding));
    c->gives_indices = true;
}

/* ---- Recipes ---- */

void fs_reduction_recipe(struct fs_case *c) {
    fatsimd_op *op = &c->call.op;
    const bool floats = !strncmp(op->name, "kahan", 5) || c->number % 4 == 1;
    c->call.rows = fs_min(c->call.rows, c->theme.length == FS_LONG ? 4 : 30);
    op->shape[0] = draw_extent(c, 70, 550);
    c->columns = op->shape[0];
    op->format = floats ? "f32" : "f64";
    op->tile = c->number % 4 ? 0 : 300;
    for (size_t i = 0; i < (strstr(op->name, "_dot") ? 2u : 1u); i++)
        c->call.in[i] = fs_input(c->call.rows, op->shape[0] * (floats ? 4 : DOUBLE),
                                 floats ? draw_floats : drawing_for(c, i));
    give_results(c, 1, strstr(op->name, "_norm") ? 2 : 3);
}

void fs_gemv_recipe(struct fs_case *c) {
    size_t *shape = c->call.op.shape;
    const bool many_vectors = c->number % 4 == 1;
    c->call.rows = fs_min(c->call.rows, c->theme.length == FS_LONG ? 2 : 3);
    shape[0] = many_vectors ? 2 : fs_between(&c->random, c->number % 2 ? 1 : 12, 20);
    shape[1] = draw_extent(c, 20, 40);
    shape[2] = fs_between(&c->random, 1, 2) + (many_vectors ? 16 : 0);
    shape[3] = DOUBLE * (shape[1] + fs_between(&c->random, 0, 2));
    c->columns = shape[3] / DOUBLE;
    take_doubles(c, 0, (shape[0] - 1) * shape[3] / DOUBLE + shape[1]);
    take_doubles(c, 1, shape[2] * shape[1]);
    if (c->number % 3 == 1)
        take_doubles(c, 2, shape[2] * shape[0]);
    give_results(c, shape[2] * shape[0], 3);
}

void fs_stencil_recipe(struct fs_case *c) {
    static const char *const modes[] = {"reflect", "constant", "nearest", "mirror", "wrap"};
    size_t *shape = c->call.op.shape;
    const size_t mode = c->number % FS_COUNT(modes);
    c->call.rows = fs_min(c->call.rows, 2);
    c->call.op.format = modes[mode];
    for (size_t i = 0; i < 7; i++)
        shape[i] = i == 3 ? draw_extent(c, 9, 20) : fs_between(&c->random, 1, i < 5 ? 2 : i - 2);
    take_doubles(c, 0, shape[0] * shape[1] * shape[2] * shape[3]);
    take_doubles(c, 1, shape[0] * shape[4] * shape[5] * shape[6]);
    if (mode == FS_CONSTANT_FILL)
        take_doubles(c, 2, shape[0]);
    give_results(c, shape[1] * shape[2] * shape[3], 2);
}

void fs_convolve_recipe(struct fs_case *c) {
    size_t *shape = c->call.op.shape;
    c->call.rows = fs_min(c->call.rows, 2);
    shape[0] = fs_between(&c->random, 1, 2);
    shape[1] = draw_extent(c, 20, c->number ? 30 : 520);
    shape[2] = fs_between(&c->random, 1, 9);
    shape[3] = fs_between(&c->random, 0, shape[2] - 1);
    shape[4] = shape[1] + shape[2] - 1 - shape[3];
    take_doubles(c, 0, shape[0] * shape[1]);
    take_doubles(c, 1, shape[0] * shape[2]);
    give_results(c, shape[4], 2);
}

static bool has_wide_indices(const struct fs_case *c) { return c->number % 3 == 1; }

static void put_index(const struct fs_case *c, void *indices, size_t i, size_t value) {
    if (has_wide_indices(c))
        ((fs_i64 *)indices)[i] = (int64_t)value;
    else
        ((fs_i32 *)indices)[i] = (int32_t)value;
}

static void draw_columns(struct fs_case *c, size_t row, void *to, size_t bytes) {
    (void)row, (void)bytes;
    for (size_t i = 0; i < c->call.op.shape[3]; i++)
        put_index(c, to, i, fs_between(&c->random, 0, c->call.op.shape[1] - 1));
}

/* Short rows, and a last one that takes what is left. */
static void draw_starts(struct fs_case *c, size_t row, void *to, size_t bytes) {
    const size_t rows = c->call.op.shape[0], stored = c->call.op.shape[3];
    (void)row, (void)bytes;
    for (size_t i = 0, start = 0; i <= rows; i++, start += fs_between(&c->random, 0, 8))
        put_index(c, to, i, i == rows ? stored : fs_min(start, stored));
}

void fs_spmm_recipe(struct fs_case *c) {
    static const size_t vectors[] = {1, 3, 17, 1, 9};
    size_t *shape = c->call.op.shape;
    const size_t index = has_wide_indices(c) ? 8 : 4;
    c->call.rows = fs_min(c->call.rows, 2);
    c->call.op.format = has_wide_indices(c) ? "i64" : "i32";
    shape[2] = vectors[c->number % FS_COUNT(vectors)];
    shape[0] = draw_extent(c, 9, shape[2] == 1 ? 80 : 5);
    shape[1] = fs_between(&c->random, 1, 20);
    shape[3] = 4 * shape[0] + (c->number ? fs_between(&c->random, 0, 70) : 700);
    take_doubles(c, 0, shape[3]);
    c->call.in[1] = fs_input(c->call.rows, index * shape[3], draw_columns);
    c->call.in[2] = fs_input(c->call.rows, index * (shape[0] + 1), draw_starts);
    take_doubles(c, 3, shape[1] * shape[2]);
    give_results(c, shape[0] * shape[2], 2);
}

void fs_fft_recipe(struct fs_case *c) {
    size_t *shape = c->call.op.shape;
    c->call.rows = fs_min(c->call.rows, 3);
    shape[0] = c->number % 2 ? 1 + draw_extent(c, 9, 12) : (size_t)1 << fs_between(&c->random, 0, 6);
    shape[1] = fs_between(&c->random, 0, 1);
    shape[2] = c->number % 3;
    c->call.op.tile = c->number % 4 < 2 ? 0 : 1;
    take_doubles(c, 0, 2 * shape[0]);
    give_results(c, 2 * shape[0], 2);
}

/* Elimination makes its own NaNs, whose signs depend on the CPU, so its values are all ordinary. */
static void draw_ordinary(struct fs_case *c, size_t row, void *to, size_t bytes) {
    (void)row;
    for (size_t i = 0; i < bytes / DOUBLE; i++)
        ((fs_f64 *)to)[i] = draw_double(&c->random, -3, 1, 53);
}

void fs_lu_recipe(struct fs_case *c) {
    const bool solving = !strcmp(c->call.op.name, "lu_solve");
    const size_t n = c->call.op.shape[0] = c->number ? draw_extent(c, 9, 22) : 75,
                 sides = c->call.op.shape[1] = 2;
    c->call.rows = fs_min(c->call.rows, 2);
    c->call.in[0] = fs_input(c->call.rows, DOUBLE * n * (n + solving), draw_ordinary);
    if (solving)
        c->call.in[1] = fs_input(c->call.rows, DOUBLE * n * sides, draw_ordinary);
    give_results(c, solving ? n * sides : n * (n + 1), 1);
}
