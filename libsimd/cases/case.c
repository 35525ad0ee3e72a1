#include "cases/case.h"

void fs_float_row(FS_DRAW_PARAMETERS) {
    fs_draw_floats(&c->random, c->scenario.distribution, to, bytes / FS_WORD);
}

void fs_stored_row(FS_DRAW_PARAMETERS) {
    fs_draw_stored(&c->random, c->scenario.distribution, &c->stored, to, bytes);
}

void fs_index_row(FS_DRAW_PARAMETERS) {
    *(fs_i32 *)to = (int32_t)(row == 1 ? c->index_limit - 1 : fs_between(&c->random, 0, c->index_limit - 1));
}

void fs_positive_row(FS_DRAW_PARAMETERS) {
    for (size_t i = 0; i < bytes / FS_WORD; i++)
        ((fs_f32 *)to)[i] = __builtin_fabsf(fs_draw_float(&c->random, bytes == FS_WORD ? -2 : -12, 0));
}

size_t fs_draw_length(struct fs_case *c, size_t block, size_t long_from) {
    if (c->scenario.length == FS_EMPTY) {
        if (!fs_one_in(&c->random, 3))
            return 0;
        c->call.rows = 0;
    }
    size_t least = c->scenario.length == FS_LONG ? long_from : 1;
    size_t most = c->scenario.length == FS_LONG ? 2 * long_from : block == 1 ? 70 : 3 * block;
    return fs_round_up(fs_between(&c->random, least, most), block);
}

void fs_case_input(struct fs_case *c, size_t input, size_t bytes, fs_draw_row *draw) {
    c->call.in[input] = fs_input(c->call.rows, bytes, draw);
}

void fs_case_output(struct fs_case *c, size_t bytes) { c->call.out = fs_output(c->call.rows, bytes); }

void fs_maybe_in_place(struct fs_case *c, size_t inputs) {
    size_t input = fs_between(&c->random, 0, 2 * inputs - 1);
    c->call.in_place = input < inputs ? &c->call.in[input] : NULL;
}

void fs_case_weights(struct fs_case *c, size_t rows) {
    c->weights = fs_input(rows, fs_row_bytes(c->stored.format, c->columns), fs_stored_row);
}

void fs_row_to_row(struct fs_case *c) {
    c->call.op.width = fs_draw_length(c, 1, 500);
    fs_case_input(c, 0, FS_WORD * c->call.op.width, fs_float_row);
    fs_case_output(c, FS_WORD * c->call.op.width);
}
