/* Arithmetic lane by lane: over a whole tile, or frame by frame where a signal feeds back. */

INLINE vf magnitude_of(vf x) { return (vf)((vi)x & 0x7fffffff); }
INLINE vf one_if(vi mask) { return (vf)(mask & 0x3f800000); }
INLINE vi is_finite(vf x) { return magnitude_of(x) < __builtin_inff(); }

/* The operation is a constant after inlining, so only its own case is compiled. */
INLINE vf apply_map(enum fs_dsp_map operation, vf a, vf b, vf c, vf d) {
    /* clang-format off */
    switch (operation) {
    case FS_DSP_neg: return -a;
    case FS_DSP_abs: return magnitude_of(a);
    case FS_DSP_sqrt: return vf_sqrt(a);
    case FS_DSP_floor: return vf_floor(a);
    case FS_DSP_clean: return (vf)((vi)a & is_finite(a) & (magnitude_of(a) >= FS_DSP_TINY));
    case FS_DSP_pow2: return (vf)((vu)(a + (0x1.8p23f + 127)) << 23);
    case FS_DSP_exponent: return vf_from_int((vi)((vu)a >> 23 & 0xff) - 127);
    case FS_DSP_mantissa: return (vf)(((vi)a & 0x7fffff) | 0x3f800000);
    case FS_DSP_add: return a + b;
    case FS_DSP_sub: return a - b;
    case FS_DSP_mul: return a * b;
    case FS_DSP_div: return a / b;
    case FS_DSP_min: return vf_min(a, b);
    case FS_DSP_max: return vf_max(a, b);
    case FS_DSP_lt: return one_if(a < b);
    case FS_DSP_le: return one_if(a <= b);
    case FS_DSP_eq: return one_if(a == b);
    case FS_DSP_select: return vf_select(a == 0, c, b);
    case FS_DSP_muladd: return a * b + c;
    case FS_DSP_mulsub: return c - a * b;
    case FS_DSP_addmul: return (a + b) * c;
    case FS_DSP_submul: return (a - b) * c;
    case FS_DSP_clamp: return vf_min(vf_max(a, b), c);
    case FS_DSP_selectlt: return vf_select(a < b, c, d);
    default: return a;
    }
    /* clang-format on */
}

INLINE float *port_at(struct fs_dsp_port port, size_t i) { return port.data + (i & port.mask); }

/* `vectors` side by side, from float i of each port on. */
INLINE void map_vectors(enum fs_dsp_map operation, int inputs, int vectors, float *out,
                        const struct fs_dsp_port in[4], size_t i) {
    const float *from[4];
    UNROLLED (k, 4)
        from[k] = port_at(in[k < inputs ? k : 0], i);
    UNROLLED (v, vectors)
        vf_store(out + v * LANES,
                 apply_map(operation, vf_load(from[0] + v * LANES), vf_load(from[1] + v * LANES),
                           vf_load(from[2] + v * LANES), vf_load(from[3] + v * LANES)));
}

/* Frames and lanes are one flat array, and the tail runs on into the buffers' slack. */
INLINE void map_tile(enum fs_dsp_map operation, int inputs, const struct fs_dsp_call *call, size_t count) {
    float *out = call->ports[0].data;
    struct fs_dsp_port in[4];
    UNROLLED (k, 4)
        in[k] = call->ports[k < inputs ? 1 + k : 1];
    for (size_t i = 0; i < count; i += FS_DSP_GROUP)
        map_vectors(operation, inputs, FS_DSP_GROUP / LANES, out + i, in, i);
}

#define MAP_CASE(name, inputs)                                                                               \
    case FS_DSP_##name:                                                                                      \
        map_tile(FS_DSP_##name, inputs, call, (last - first) * call->width);                                 \
        break;

KERNEL void dsp_map(FS_KERNEL_PARAMETERS) {
    const struct fs_dsp_call *call = args->more;
    switch (call->words[0]) { FS_DSP_MAPS(MAP_CASE) }
}

#define INTERPRET_CASE(name, inputs)                                                                         \
    case FS_DSP_##name:                                                                                      \
        UNROLLED (k, 4)                                                                                      \
            in[k] = ports[word[k < inputs ? 2 + k : 2]];                                                     \
        map_vectors(FS_DSP_##name, inputs, vectors, port_at(ports[word[1]], i), in, i);                      \
        break;

/* If a signal is narrower than a vector, the spare lanes hold later frames. The results in those lanes are
 * wrong, but the next frame overwrites them. */
INLINE void interpret(const struct fs_dsp_call *call, size_t count, int vectors) {
    const struct fs_dsp_port *ports = call->ports;
    const int32_t *code = call->words + 1, *end = code + call->words[0] * FS_DSP_INSTRUCTION_WORDS;
    for (size_t i = 0, width = call->width; i < count; i += width)
        for (const int32_t *word = code; word < end; word += FS_DSP_INSTRUCTION_WORDS) {
            struct fs_dsp_port in[4];
            switch (word[0]) { FS_DSP_MAPS(INTERPRET_CASE) }
        }
}

KERNEL void dsp_interpret(FS_KERNEL_PARAMETERS) {
    const struct fs_dsp_call *call = args->more;
    const size_t count = (last - first) * call->width;
    if (call->width <= LANES)
        interpret(call, count, 1);
    else if (call->width == 2 * LANES)
        interpret(call, count, 2);
    else if (8 * LANES > FS_DSP_GROUP || call->width == 4 * LANES)
        interpret(call, count, 4 * LANES > FS_DSP_GROUP ? 0 : 4);
    else
        interpret(call, count, 8);
}

#undef MAP_CASE
#undef INTERPRET_CASE
