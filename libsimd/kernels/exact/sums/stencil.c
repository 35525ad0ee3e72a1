/* The scalar parts of exact_stencil and exact_convolve: boundaries, taps, and fs_stencil_reference. */
#include "kernels/exact/sums/stencil.h"

#define OUTSIDE SIZE_MAX

/* The index along an axis from which `index - before` takes its value, after the boundary rule. */
FS_INLINE size_t source(const struct fs_stencil *s, int axis, size_t index) {
    const size_t size = s->grid[axis], before = s->before[axis];
    if (index - before < size)
        return index - before;
    if (s->boundary == FS_CONSTANT_FILL || s->boundary == FS_CONVOLUTION)
        return OUTSIDE;
    if (s->boundary == FS_NEAREST || size == 1)
        return index < before ? 0 : size - 1;
    const size_t period = s->boundary == FS_WRAP ? size : s->boundary == FS_REFLECT ? 2 * size : 2 * size - 2;
    const size_t phase =
        index < before ? period - 1 - (before - index - 1) % period : (index - before) % period;
    return phase < size ? phase : period - phase - (s->boundary == FS_REFLECT);
}

/* A line of the grid, or NULL if it lies outside; and the fill for values outside. */
struct line {
    const fs_f64 *values;
    double fill;
};

/* The lines of weights of all channels are numbered consecutively. Lowering keeps their count within 32
 * bits. */
static struct line line_under(const struct fs_stencil *s, const struct fs_segment *segment, uint32_t number) {
    const uint32_t plane = number / (uint32_t)s->weights[1], channel = plane / (uint32_t)s->weights[0];
    const size_t z = source(s, 0, segment->at[0] + plane % (uint32_t)s->weights[0]),
                 y = source(s, 1, segment->at[1] + number % (uint32_t)s->weights[1]);
    return (struct line){z == OUTSIDE || y == OUTSIDE
                             ? NULL
                             : segment->grid + ((channel * s->grid[0] + z) * s->grid[1] + y) * s->grid[2],
                         segment->fill ? segment->fill[channel] : 0};
}

FS_INLINE double value_in(const struct fs_stencil *s, struct line line, size_t index) {
    const size_t x = source(s, 2, index);
    return line.values && x != OUTSIDE ? line.values[x] : line.fill;
}

FS_INLINE double weight_in(const struct fs_stencil *s, const struct fs_segment *segment, size_t line,
                           size_t k) {
    return segment
        ->weights[line * s->weights[2] + (s->boundary == FS_CONVOLUTION ? s->weights[2] - 1 - k : k)];
}

struct fs_segment fs_segment_of(const struct fs_args *args, size_t item) {
    const struct fs_stencil *s = args->more;
    const size_t across = fs_ceil_div(s->out[2], s->segment), lines = s->out[0] * s->out[1];
    const size_t problem = item / across / lines, line = item / across % lines,
                 x = item % across * s->segment;
    return (struct fs_segment){fs_row(args->in[0], problem),
                               fs_row(args->in[1], problem),
                               args->in[2].data ? fs_row(args->in[2], problem) : NULL,
                               (uint8_t *)fs_row(args->out, problem) +
                                   (line * s->out[2] + x) * fs_rounded_bytes(s->rounding),
                               {line / s->out[1], line % s->out[1], x},
                               fs_min(s->out[2] - x, s->segment)};
}

size_t fs_list_taps(const struct fs_stencil *s, const struct fs_segment *segment, struct fs_tap *taps) {
    size_t count = 0;
    for (size_t line = 0; line < fs_stencil_lines(s); line++)
        for (size_t k = 0; k < s->weights[2]; k++) {
            taps[count] = (struct fs_tap){weight_in(s, segment, line, k), line * fs_stencil_pitch(s) + k};
            count += taps[count].weight != 0 || s->boundary == FS_CONVOLUTION;
        }
    return count;
}

void fs_copy_lines(const struct fs_stencil *s, const struct fs_segment *segment, const struct fs_tap *taps,
                   size_t tap_count, double *copies) {
    const size_t pitch = fs_stencil_pitch(s), start = segment->at[2];
    const size_t length = segment->count + s->weights[2] - 1,
                 used = fs_round_up(segment->count, FS_SEGMENT_STEP) + s->weights[2] - 1;
    const size_t begin = fs_min(fs_max(s->before[2], start) - start, length),
                 end = fs_min(fs_max(s->before[2] + s->grid[2], start) - start, length);
    for (uint32_t number = 0, tap = 0; tap < tap_count; number++, copies += pitch) {
        const size_t first_tap = tap;
        while (tap < tap_count && taps[tap].offset < (number + 1) * pitch)
            tap++;
        if (tap == first_tap)
            continue;
        const struct line line = line_under(s, segment, number);
        const size_t copied = line.values ? end - begin : 0;
        for (size_t i = 0; i < begin; i++)
            copies[i] = value_in(s, line, start + i);
        if (copied)
            memcpy(copies + begin, line.values + (start + begin - s->before[2]), copied * sizeof *copies);
        for (size_t i = begin + copied; i < length; i++)
            copies[i] = value_in(s, line, start + i);
        for (size_t i = length; i < used; i++)
            copies[i] = 0;
    }
}

void fs_stencil_result(const struct fs_stencil *s, const struct fs_segment *segment, size_t i) {
    struct fs_accumulator sum = {.saw = FS_SAW_OTHER};
    for (uint32_t number = 0; number < fs_stencil_lines(s); number++) {
        const struct line line = line_under(s, segment, number);
        for (size_t k = 0; k < s->weights[2]; k++) {
            const size_t index = segment->at[2] + i + k;
            const double weight = weight_in(s, segment, number, k);
            if (s->boundary == FS_CONVOLUTION ? source(s, 2, index) != OUTSIDE : weight != 0)
                fs_accumulate_product(&sum, weight, value_in(s, line, index));
        }
    }
    fs_round(&sum, s->rounding, segment->out + i * fs_rounded_bytes(s->rounding));
}

void fs_stencil_reference(FS_KERNEL_PARAMETERS) {
    for (size_t item = first; item < last; item++) {
        const struct fs_segment segment = fs_segment_of(args, item);
        for (size_t i = 0; i < segment.count; i++)
            fs_stencil_result(args->more, &segment, i);
    }
}
