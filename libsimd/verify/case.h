/* A test case: one public operation with all of its inputs. A recipe first describes the case, without
 * memory. Its operands are then laid out in one image, with guard bytes around every row, and drawn. */
#ifndef FS_VERIFY_CASE_H
#define FS_VERIFY_CASE_H

#include "verify/values.h"
#include "runtime/registry.h"

/* Consecutive cases go through a cycle of themes, so that a few of them leave nothing out. */
struct fs_theme {
    enum { FS_ONE_ROW, FS_FEW_ROWS, FS_MANY_ROWS } batch;
    enum { FS_EMPTY, FS_SHORT, FS_LONG } length;
    enum fs_mood mood;
};

enum { FS_CASE_ROWS = 80, FS_CASE_SEQUENCES = 3 }; /* the most */

struct fs_case;
typedef void fs_draw_row(struct fs_case *c, size_t row, void *to, size_t bytes);

struct fs_operand {
    fs_draw_row *draw; /* NULL for an output */
    bool present;
    size_t rows, bytes;
    size_t start, stride; /* in the image */
};

struct fs_call {
    fatsimd_op op; /* without its buffers, matrix and instruction sets */
    size_t rows;
    struct fs_operand out, in[FS_INPUTS];
    const struct fs_operand *in_place; /* the input that is also the output, or NULL */
};

struct fs_case {
    uint64_t random;
    size_t number;
    struct fs_theme theme;
    struct fs_anatomy stored; /* the format of the weights, the cache or the stored rows */
    struct fs_call call;
    enum fs_format_id result; /* the output's format, unless it holds indices */
    bool gives_indices;
    size_t index_limit;

    struct fs_operand weights;
    size_t columns;

    /* `store` first fills `context` positions of each sequence. Queries see only `seen` of them. */
    struct fs_call store;
    size_t sequences, context;
    struct {
        size_t begin, end;
    } seen[FS_CASE_SEQUENCES];
    int32_t position_of[FS_CASE_ROWS], sequence_of[FS_CASE_ROWS];

    uint8_t *image;
    size_t image_bytes;
    fatsimd_matrix *matrix;
};

static inline struct fs_operand fs_input(size_t rows, size_t bytes, fs_draw_row *draw) {
    return (struct fs_operand){.draw = draw, .present = true, .rows = rows, .bytes = bytes};
}

static inline struct fs_operand fs_output(size_t rows, size_t bytes) { return fs_input(rows, bytes, NULL); }

/* Fills in the calls that exercise a registry operation, from `random`, `theme` and `call.rows`. */
fatsimd_status fs_follow_recipe(struct fs_case *c, const char *operation);
void fs_attention_recipe(struct fs_case *c);

/* The case must be freed also after a failure. */
fatsimd_status fs_make_case(struct fs_case *c, const char *operation, uint64_t seed, size_t number);
void fs_free_case(struct fs_case *c);

/* The case's shape, for a message. */
void fs_describe_case(const struct fs_case *c, char *text, size_t capacity);

/* Adds results to a digest. */
void fs_absorb(uint64_t *digest, const uint8_t *data, size_t bytes);

/* One execution of a case. */
struct fs_trial {
    const struct fs_operation *operation;
    enum fs_isa isa;
    int threads;
    uint8_t *image; /* becomes a copy of the case's, and then takes the results */
    uint64_t calls; /* of the operation's variant for `isa`, as the runs counted them */
};

fatsimd_status fs_run_trial(const struct fs_case *c, struct fs_trial *trial);

#endif
