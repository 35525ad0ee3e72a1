/* The three loop nests of every vector matmul. A family of formats supplies the innermost steps.
 *
 * One token is bound by memory: it reads the packed bits directly, from several panels at once.
 *
 * A few tokens, as a server or speculation has, read the bits in the same way, and decode them once for a
 * group of tokens. Unpacking would cost them more than it saves, and leave the bus idle meanwhile.
 *
 * Many tokens are bound by arithmetic. A strip of a few vectors of rows is unpacked, a slab of k at a
 * time, into L1, and microkernels of a few tokens run over it. Between slabs the sums rest in the
 * output, which continues the same chain of roundings. */
#ifndef FS_KERNELS_MATMUL_LOOPS_H
#define FS_KERNELS_MATMUL_LOOPS_H

#include "kernels/llm/matmul/matmul.h"
#include "kernels/vector_math.h"

/* Arm has narrow vectors but many registers, so its strips are a whole panel too. */
enum {
    STRIP_VECTORS = LANES == 4 && REGISTERS == 32 ? 4 : 2,
    STRIP = STRIP_VECTORS * LANES,
    STRIP_PANELS = (STRIP + FS_PANEL - 1) / FS_PANEL
};

/* Adds one packed block of a panel, times one token, to the panel's sums. */
typedef void direct_step(const uint8_t *packed, const uint8_t *x, size_t prefetch, vf sums[VECTORS_16]);

/* Fetches `bytes` that lie `distance` ahead. A super-block's step does that itself, a share at a time:
 * 36 or more fetches at once would fill the miss queue and stall. */
INLINE void fetch_lines(const uint8_t *from, size_t bytes, size_t distance) {
    UNROLLED (line, fs_ceil_div(bytes, FS_LINE))
        __builtin_prefetch((const void *)((uintptr_t)from + distance + (size_t)line * FS_LINE));
}

/* Takes `turn` blocks from each of the streams, which are `apart` bytes from one another. */
INLINE void direct_turn(const struct fs_format *f, direct_step *step, int turn, const uint8_t *packed,
                        const uint8_t *x, size_t streams, size_t apart, size_t prefetch,
                        vf sums[][VECTORS_16]) {
    const size_t block_bytes = fs_packed_block_bytes(f);
    for (size_t stream = 0; stream < streams; stream++, packed += apart) {
        vf held[VECTORS_16];
        if (!f->sub)
            fetch_lines(packed, (size_t)turn * block_bytes, prefetch);
        UNROLLED (v, VECTORS_16)
            held[v] = sums[stream][v];
        UNROLLED (b, turn)
            step(packed + (size_t)b * block_bytes, x + (size_t)b * fs_activation_block_bytes(f), prefetch,
                 held);
        UNROLLED (v, VECTORS_16)
            sums[stream][v] = held[v];
    }
}

INLINE void store_panel(const struct fs_args *args, size_t token, size_t panel, const vf sums[VECTORS_16]) {
    UNROLLED (v, VECTORS_16) {
        size_t row = panel * FS_PANEL + (size_t)v * LANES;
        if (row < args->weights.rows)
            store_upto((fs_f32 *)fs_row(args->out, token) + row, sums[v],
                       (ptrdiff_t)(args->weights.rows - row));
    }
}

INLINE void one_token(const struct fs_format *f, direct_step *step, int turn, const struct fs_args *args,
                      size_t first, size_t last) {
    const size_t blocks = args->weights.columns / f->block, panel_bytes = args->weights.panel_bytes;
    /* Each stream walks its own share of the panels, so it stays contiguous from panel to panel. */
    const size_t share = fs_ceil_div(last - first, FS_MATMUL_STREAMS), prefetch = args->prefetch;
    for (size_t panel = first; panel < first + share; panel++) {
        const size_t streams = fs_ceil_div(last - panel, share);
        const uint8_t *packed = args->weights.panels + panel * panel_bytes, *x = args->in[0].data;
        vf sums[FS_MATMUL_STREAMS][VECTORS_16] = {0};
        size_t b = 0;
        for (; b + (size_t)turn <= blocks; b += (size_t)turn)
            direct_turn(f, step, turn, packed + b * fs_packed_block_bytes(f),
                        x + b * fs_activation_block_bytes(f), streams, share * panel_bytes, prefetch, sums);
        for (; turn > 1 && b < blocks; b++)
            direct_turn(f, step, 1, packed + b * fs_packed_block_bytes(f),
                        x + b * fs_activation_block_bytes(f), streams, share * panel_bytes, prefetch, sums);
        for (size_t stream = 0; stream < streams; stream++)
            store_panel(args, 0, panel + stream * share, sums[stream]);
    }
}

enum {
    GROUP = 4,     /* the most tokens that share one decoding; the least is 2 */
    MOST_FEW = 12, /* tokens */
    FEW_TURN_BYTES = 1024,
    FEW_PREFETCH = 1536
};

/* Adds `blocks` packed blocks of a panel, times a group of tokens, to their sums. */
#define GROUP_PARAMETERS const uint8_t *packed, struct fs_view x, size_t blocks, vf sums[][VECTORS_16]
typedef void group_step(GROUP_PARAMETERS);

/* A group's sums must fit the registers. AMX, whose microkernel takes 16 tokens, never gets fewer. */
INLINE bool has_groups(int microkernel_tokens) {
    return GROUP * VECTORS_16 <= REGISTERS / 2 && microkernel_tokens >= GROUP && microkernel_tokens < 16;
}

/* `steps` are for groups of 2, 3 and 4. An item is a pair of panels. */
KERNEL void few_tokens(group_step *const steps[], const struct fs_args *args, size_t first, size_t last) {
    const struct fs_format *f = &fs_formats[args->format];
    const size_t blocks = args->weights.columns / f->block, block_bytes = fs_packed_block_bytes(f);
    const size_t turn = fs_ceil_div(FEW_TURN_BYTES, block_bytes), tokens = args->rows;
    const size_t start = 2 * first, end = fs_min(2 * last, fs_ceil_div(args->weights.rows, FS_PANEL));
    const size_t share = fs_ceil_div(end - start, FS_MATMUL_STREAMS), x_bytes = fs_activation_block_bytes(f);
    for (size_t panel = start; panel < start + share; panel++) {
        const size_t streams = fs_ceil_div(end - panel, share);
        vf sums[FS_MATMUL_STREAMS][MOST_FEW][VECTORS_16];
        for (size_t stream = 0; stream < streams; stream++)
            memset(sums[stream], 0, tokens * sizeof sums[0][0]);
        for (size_t b = 0; b < blocks; b += turn)
            for (size_t stream = 0; stream < streams; stream++) {
                const uint8_t *packed =
                    fs_panel_of(&args->weights, (panel + stream * share) * FS_PANEL) + b * block_bytes;
                for (size_t t = 0, group; t < tokens; t += group) {
                    const struct fs_view x = {(uint8_t *)fs_row(args->in[0], t) + b * x_bytes,
                                              args->in[0].stride};
                    group = tokens - t == GROUP + 1 ? GROUP - 1 : fs_min(tokens - t, GROUP);
                    steps[group - 2](packed, x, fs_min(turn, blocks - b), sums[stream] + t);
                }
            }
        for (size_t stream = 0; stream < streams; stream++)
            for (size_t t = 0; t < tokens; t++)
                store_panel(args, t, panel + stream * share, sums[stream][t]);
    }
}

/* One slab of one strip, against a tile of tokens. */
struct slab {
    const vi *weights; /* unpacked */
    size_t blocks;
    struct fs_view x, y; /* at the first token, and at the slab's first block and the strip's first row */
    ptrdiff_t rows;      /* from the strip's first to the matrix's last */
    bool fresh;          /* the sums start from 0 */
    /* The packed slab that comes next is fetched a little in each turn of the microkernel's loop. */
    uintptr_t ahead, ahead_end;
    size_t ahead_step, panel_bytes;
};

INLINE void fetch_ahead(uintptr_t *ahead, size_t step, size_t panel_bytes) {
    for (uintptr_t end = *ahead + step; *ahead != end; *ahead += FS_LINE)
        UNROLLED (panel, STRIP_PANELS)
            __builtin_prefetch((const void *)(*ahead + (size_t)panel * panel_bytes), 0, 2);
}

INLINE void load_sums(const struct slab *slab, int tokens, vf sums[][STRIP_VECTORS]) {
    UNROLLED (t, tokens)
        UNROLLED (v, STRIP_VECTORS)
            sums[t][v] = slab->fresh ? (vf){0}
                                     : load_upto((fs_f32 *)fs_row(slab->y, (size_t)t) + v * LANES,
                                                 slab->rows - v * LANES);
}

INLINE void store_sums(const struct slab *slab, int tokens, vf sums[][STRIP_VECTORS]) {
    const struct fs_view y = slab->y;
    const ptrdiff_t rows = slab->rows;
    UNROLLED (t, tokens)
        UNROLLED (v, STRIP_VECTORS)
            store_upto((fs_f32 *)fs_row(y, (size_t)t) + v * LANES, sums[t][v], rows - v * LANES);
}

/* A strip's packed weights: part of a panel, a whole one, or two. */
struct strip {
    const uint8_t *block; /* in the first panel */
    size_t panel_bytes;
    int first_vector; /* within that panel */
};

INLINE const uint8_t *strip_block(struct strip strip, int v) {
    return strip.block + (size_t)(v / VECTORS_16) * strip.panel_bytes;
}
INLINE int strip_vector(struct strip strip, int v) {
    return STRIP < (int)FS_PANEL ? strip.first_vector + v : v % VECTORS_16;
}

/* What a format gives the loop nest for many tokens. */
struct tiling {
    void (*unpack)(struct strip strip, size_t blocks, vi *to);
    size_t block_vectors; /* that one block unpacks to, for the whole strip */
    size_t turn_blocks;   /* between two calls of fetch_ahead */
    struct {
        size_t tokens;
        void (*multiply)(struct slab *slab);
    } microkernels[3]; /* most tokens first, down to one */
};

INLINE void multiply_slab(const struct tiling *tiling, struct slab *slab, size_t tokens) {
    size_t turns =
        fs_ceil_div(tokens, tiling->microkernels[0].tokens) * fs_ceil_div(slab->blocks, tiling->turn_blocks);
    slab->ahead_step = fs_round_up(fs_ceil_div(slab->ahead_end - slab->ahead, fs_max(turns, 1)), FS_LINE);
    for (size_t i = 0; tokens; i++)
        for (size_t step = tiling->microkernels[i].tokens; tokens >= step; tokens -= step) {
            if (slab->ahead >= slab->ahead_end)
                slab->ahead_step = 0;
            tiling->microkernels[i].multiply(slab);
            slab->x.data += step * slab->x.stride;
            slab->y.data += step * slab->y.stride;
        }
}

KERNEL void many_tokens(const struct tiling *tiling, FS_KERNEL_PARAMETERS) {
    const struct fs_format *f = &fs_formats[args->format];
    const struct fs_weights *weights = &args->weights;
    const size_t blocks = weights->columns / f->block, block_bytes = fs_packed_block_bytes(f);
    /* A panel of float32 is its own unpacked strip. Then no scratch bounds a slab, and a longer one from
     * L2 is faster than a shorter one from L1. */
    const bool in_place = args->format == FS_f32 && STRIP == (int)FS_PANEL;
    const size_t depth =
        fs_even_part(blocks, in_place ? 1024 : FS_MATMUL_SCRATCH / (tiling->block_vectors * sizeof(vi)));
    for (struct fs_matmul_part part; first < last; first += part.items) {
        part = fs_matmul_part(args, first, last);
        size_t block = 0;
        do { /* also with no columns, which must still write zeros */
            for (size_t row = part.first_row; row < part.last_row; row += STRIP) {
                size_t next_row = row + STRIP, next_block = block;
                if (next_row >= part.last_row) {
                    bool deeper = block + depth < blocks;
                    next_row = deeper ? part.first_row : next_row;
                    next_block = deeper ? block + depth : 0;
                }
                struct slab slab = {
                    .weights = scratch,
                    .blocks = fs_min(depth, blocks - block),
                    .x = {(uint8_t *)fs_row(args->in[0], part.first_token) +
                              block * fs_activation_block_bytes(f),
                          args->in[0].stride},
                    .y = {(uint8_t *)fs_row(args->out, part.first_token) + row * sizeof(float),
                          args->out.stride},
                    .rows = (ptrdiff_t)(weights->rows - row),
                    .fresh = block == 0,
                    .ahead = (uintptr_t)weights->panels + next_row / FS_PANEL * weights->panel_bytes +
                             next_block * block_bytes,
                    .panel_bytes = weights->panel_bytes};
                slab.ahead_end = slab.ahead + fs_min(depth, blocks - next_block) * block_bytes;
                const uint8_t *packed = fs_panel_of(weights, row) + block * block_bytes;
                if (in_place)
                    slab.weights = (const vi *)(const void *)packed;
                else
                    tiling->unpack(
                        (struct strip){packed, weights->panel_bytes, (int)(row % FS_PANEL / LANES)},
                        slab.blocks, scratch);
                multiply_slab(tiling, &slab, part.tokens);
            }
        } while ((block += depth) < blocks);
    }
}

/* Defines matmul_ID from a family's FAMILY_direct, _group, _few, _unpack, _multiply, _tokens,
 * _block_vectors and _TURN_BLOCKS. */
#define DEFINE_MATMUL(id, family)                                                                            \
    INLINE void direct_##id(const uint8_t *packed, const uint8_t *x, size_t prefetch, vf sums[VECTORS_16]) { \
        family##_direct(FS_##id, packed, x, prefetch, sums);                                                 \
    }                                                                                                        \
    KERNEL void two_##id(GROUP_PARAMETERS) { family##_group(FS_##id, 2, packed, x, blocks, sums); }          \
    KERNEL void three_##id(GROUP_PARAMETERS) { family##_group(FS_##id, 3, packed, x, blocks, sums); }        \
    KERNEL void four_##id(GROUP_PARAMETERS) { family##_group(FS_##id, 4, packed, x, blocks, sums); }         \
    KERNEL void unpack_##id(struct strip strip, size_t blocks, vi *to) {                                     \
        family##_unpack(FS_##id, strip, blocks, to);                                                         \
    }                                                                                                        \
    KERNEL void multiply_most_##id(struct slab *slab) {                                                      \
        family##_multiply(FS_##id, family##_tokens(FS_##id), slab);                                          \
    }                                                                                                        \
    KERNEL void multiply_two_##id(struct slab *slab) { family##_multiply(FS_##id, 2, slab); }                \
    KERNEL void multiply_one_##id(struct slab *slab) { family##_multiply(FS_##id, 1, slab); }                \
    KERNEL void matmul_##id(FS_KERNEL_PARAMETERS) {                                                          \
        if (args->rows == 1) {                                                                               \
            one_token(&fs_formats[FS_##id], direct_##id, family##_TURN_BLOCKS, args, first, last);           \
            return;                                                                                          \
        }                                                                                                    \
        if (has_groups(family##_tokens(FS_##id)) && args->rows <= family##_few(FS_##id)) {                   \
            few_tokens((group_step *const[]){two_##id, three_##id, four_##id}, args, first, last);           \
            return;                                                                                          \
        }                                                                                                    \
        const struct tiling tiling = {unpack_##id,                                                           \
                                      family##_block_vectors(FS_##id),                                       \
                                      family##_TURN_BLOCKS,                                                  \
                                      {{(size_t)family##_tokens(FS_##id), multiply_most_##id},               \
                                       {2, multiply_two_##id},                                               \
                                       {1, multiply_one_##id}}};                                             \
        many_tokens(&tiling, args, first, last, scratch);                                                    \
    }

#define MATMUL_ENTRY(id, ...) {"matmul." #id, matmul_##id},

#endif
