/* Lanes are neighbouring outputs. The lines under a segment are first copied with their boundaries, so
 * that every tap is a plain load. */
struct stencil_tile {
    const struct fs_tap *taps;
    const double *values;
};

INLINE struct factors fetch_tap(const void *source, size_t k, int vector) {
    const struct stencil_tile *tile = source;
    return (struct factors){vd_splat(tile->taps[k].weight),
                            vd_load(tile->values + tile->taps[k].offset + vector * DOUBLES)};
}

KERNEL void stencil(FS_KERNEL_PARAMETERS) {
    const struct fs_stencil *s = args->more;
    double *copies = scratch;
    struct fs_tap *taps = (struct fs_tap *)(copies + fs_stencil_lines(s) * fs_stencil_pitch(s));
    const fs_f64 *listed = NULL;
    size_t tap_count = 0;
    for (size_t item = first; item < last; item++) {
        const struct fs_segment segment = fs_segment_of(args, item);
        if (segment.weights != listed)
            tap_count = fs_list_taps(s, &segment, taps);
        listed = segment.weights;
        fs_copy_lines(s, &segment, taps, tap_count, copies);
        for (size_t i = 0; i < segment.count; i += MAX_VECTORS * DOUBLES) {
            const struct stencil_tile tile = {taps, copies + i};
            uint32_t undecided =
                round_tile(MAX_VECTORS, fetch_tap, &tile, tap_count, s->rounding,
                           segment.out + i * fs_rounded_bytes(s->rounding), segment.count - i);
            for (; undecided; undecided &= undecided - 1)
                fs_stencil_result(s, &segment, i + (size_t)__builtin_ctz(undecided));
        }
    }
}
