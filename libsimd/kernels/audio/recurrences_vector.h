/* The fused recurrences. Each is a chain of dependent operations, 9 to 80 cycles long, so up to four vectors
 * of lanes go through it side by side. */

INLINE void onepole(vf *y, const vf *x, vf *s) { y[0] = s[0] = s[0] * x[1] + x[0]; }

INLINE void follower(vf *y, const vf *x, vf *s) {
    y[0] = s[0] = (s[0] - x[0]) * vf_select(s[0] < x[0], x[1], x[2]) + x[0];
}

INLINE void biquad(vf *y, const vf *x, vf *s) {
    y[0] = x[0] * x[1] + s[0];
    s[0] = x[0] * x[2] + s[1] - y[0] * x[4];
    s[1] = x[0] * x[3] - y[0] * x[5];
}

INLINE void svf(vf *y, const vf *x, vf *s) {
    const vf rest = x[0] - s[1], low = s[0] * x[2] + s[1] + rest * x[3], band = s[0] * x[1] + rest * x[2];
    s[0] = band + band - s[0];
    s[1] = low + low - s[1];
    y[0] = low;
    y[1] = band;
}

/* The ladder's chain of dependent operations is too long for the CPU to overlap one vector's with the next.
 * So each link is done for all vectors before the next link. */
#define EACH_LINK(value)                                                                                     \
    UNROLLED (v, vectors) {                                                                                  \
        u[v] = value;                                                                                        \
        PIN(u[v]);                                                                                           \
    }
#define INPUT(k) vf_load(port_at(ports[1 + k], i) + v * LANES)

INLINE void ladder(int vectors, const struct fs_dsp_port *ports, size_t i, vf s[4][4]) {
    vf u[4];
    EACH_LINK(s[v][0] * INPUT(1) + s[v][1])
    EACH_LINK(u[v] * INPUT(1) + s[v][2])
    EACH_LINK(u[v] * INPUT(1) + s[v][3])
    EACH_LINK((INPUT(0) - u[v] * INPUT(3)) * INPUT(4))
    EACH_LINK(vf_min(vf_max(u[v], vf_splat(-1.5f)), vf_splat(1.5f)))
    EACH_LINK(u[v] - u[v] * u[v] * (u[v] * (float)(4.0 / 27)))
    UNROLLED (stage, 4) {
        EACH_LINK(u[v] * INPUT(1) + s[v][stage] * INPUT(2))
        UNROLLED (v, vectors)
            s[v][stage] = u[v] + u[v] - s[v][stage];
    }
    UNROLLED (v, vectors)
        vf_store(ports[0].data + i + v * LANES, u[v]);
}

INLINE void phasor(vf *y, const vf *x, vf *s) {
    const vf moved = s[0] + x[0];
    y[0] = s[0];
    s[0] = moved - vf_floor(moved);
}

INLINE void saw(vf *y, const vf *x, vf *s) {
    const vf phase = s[0];
    const vf after = vf_max(1 - phase * x[1], vf_splat(0)),
             before = vf_max(1 - (1 - phase) * x[1], vf_splat(0));
    y[0] = phase + phase - 1 + (after * after - before * before);
    phasor(&y[1], x, s);
}

INLINE void one_frame(enum fs_dsp_kernel kernel, vf *y, const vf *x, vf *s) {
    /* clang-format off */
    switch (kernel) {
    case FS_DSP_onepole: onepole(y, x, s); break;
    case FS_DSP_follower: follower(y, x, s); break;
    case FS_DSP_biquad: biquad(y, x, s); break;
    case FS_DSP_svf: svf(y, x, s); break;
    case FS_DSP_phasor: phasor(y, x, s); break;
    default: saw(y, x, s);
    }
    /* clang-format on */
}

/* Does the lanes from `lane` on. As in the interpreter, the next frame overwrites the results of spare
 * lanes. */
INLINE void run_recurrence(enum fs_dsp_kernel kernel, int outputs, int inputs, int states, int vectors,
                           const struct fs_dsp_call *call, size_t count, size_t lane) {
    struct fs_dsp_port ports[8];
    vf s[4][4];
    UNROLLED (k, outputs + inputs)
        ports[k] = (struct fs_dsp_port){call->ports[k].data + lane, call->ports[k].mask};
    UNROLLED (v, vectors)
        UNROLLED (k, states)
            s[v][k] = vf_load(call->state + k * FS_DSP_GROUP + lane + v * LANES);
    for (size_t i = 0, width = call->width; i < count; i += width)
        if (kernel == FS_DSP_ladder)
            ladder(vectors, ports, i, s);
        else
            UNROLLED (v, vectors) {
                vf x[6], y[2];
                UNROLLED (k, inputs)
                    x[k] = vf_load(port_at(ports[outputs + k], i) + v * LANES);
                one_frame(kernel, y, x, s[v]);
                UNROLLED (k, outputs)
                    vf_store(ports[k].data + i + v * LANES, y[k]);
            }
    UNROLLED (v, vectors)
        UNROLLED (k, states)
            vf_store(call->state + k * FS_DSP_GROUP + lane + v * LANES, s[v][k]);
}

#define RECURRENCE(name, outputs, inputs, states)                                                            \
    KERNEL void dsp_##name(FS_KERNEL_PARAMETERS) {                                                           \
        const struct fs_dsp_call *call = args->more;                                                         \
        const size_t count = (last - first) * call->width;                                                   \
        if (call->width <= LANES)                                                                            \
            run_recurrence(FS_DSP_##name, outputs, inputs, states, 1, call, count, 0);                       \
        else if (call->width == 2 * LANES || 4 * LANES > FS_DSP_GROUP)                                       \
            run_recurrence(FS_DSP_##name, outputs, inputs, states, 2, call, count, 0);                       \
        else                                                                                                 \
            for (size_t lane = 0; lane < call->width; lane += 4 * LANES)                                     \
                run_recurrence(FS_DSP_##name, outputs, inputs, states, 4, call, count, lane);                \
    }
FS_DSP_RECURRENCES(RECURRENCE)

/* A cascade's sections are lanes, each SKEW frames behind the one before. A step stores its input and then
 * its outputs as one row, and loads an older row from its start, which hands each output to the next section
 * without a shuffle. That row is old enough to have left the store buffer. */
enum { SKEW = 4, ROWS = 2 * SKEW };

INLINE void cascade(const struct fs_dsp_call *call, const float *coefficients, size_t frames, int vectors) {
    const size_t width = call->width, lag = SKEW * ((size_t)call->words[0] - 1);
    const float *in = call->ports[1].data;
    float *out = call->ports[0].data;
    _Alignas(64) float rows[ROWS][3 * FS_DSP_CASCADE] = {0};
    vf s[4][2], x[4][6];
    vi starts[4];
    UNROLLED (v, vectors) {
        starts[v] = ((vi_lane_numbers() + v * LANES) >> __builtin_ctzll(width)) * SKEW;
        UNROLLED (k, 2)
            s[v][k] = vf_load(call->state + k * FS_DSP_GROUP + v * LANES);
        UNROLLED (k, 5)
            x[v][1 + k] = vf_load(coefficients + k * FS_DSP_CASCADE + v * LANES);
    }
    for (size_t n = 0; n < SKEW && n < frames; n++)
        memcpy(rows[n], in + n * width, width * sizeof(float));
    for (size_t n = 0; n < frames + lag + SKEW; n++) {
        const float *old = rows[n % ROWS];
        float *row = rows[(n + SKEW) % ROWS];
        if (n >= lag + SKEW)
            vf_store(out + (n - lag - SKEW) * width, vf_load(old + (size_t)call->words[0] * width));
        if (n + SKEW < frames)
            vf_store(row, vf_load(in + (n + SKEW) * width));
        UNROLLED (v, vectors) {
            vf y, next[2] = {s[v][0], s[v][1]};
            x[v][0] = vf_load(old + v * LANES);
            biquad(&y, x[v], next);
            vf_store(row + width + v * LANES, y);
            if (__builtin_expect(n < lag || n >= frames, 0)) {
                const vi active = (vu)((int32_t)n - starts[v]) < (uint32_t)frames;
                UNROLLED (k, 2)
                    next[k] = vf_select(active, next[k], s[v][k]);
            }
            UNROLLED (k, 2)
                s[v][k] = next[k];
        }
    }
    UNROLLED (v, vectors)
        UNROLLED (k, 2)
            vf_store(call->state + k * FS_DSP_GROUP + v * LANES, s[v][k]);
}

/* While the coefficients change, each frame goes through the sections in turn. A section's spare lanes
 * overlap the states of later sections, which are stored after it and so overwrite them. */
INLINE void cascade_serial(const struct fs_dsp_call *call, size_t frames) {
    const size_t width = call->width, sections = (size_t)call->words[0];
    vf s[FS_DSP_CASCADE][2];
    for (size_t section = 0; section < sections; section++)
        UNROLLED (k, 2)
            s[section][k] = vf_load(call->state + k * FS_DSP_GROUP + section * width);
    for (size_t i = 0; i < frames * width; i += width) {
        vf y = vf_load(port_at(call->ports[1], i));
        for (size_t section = 0; section < sections; section++) {
            vf x[6] = {y};
            UNROLLED (k, 5)
                x[1 + k] = vf_load(port_at(call->ports[2 + 5 * section + (size_t)k], i));
            biquad(&y, x, s[section]);
        }
        vf_store(call->ports[0].data + i, y);
    }
    for (size_t section = 0; section < sections; section++)
        UNROLLED (k, 2)
            vf_store(call->state + k * FS_DSP_GROUP + section * width, s[section][k]);
}

/* A cascade has at most four lanes, so a frame fits the narrowest vector. The skewed form only pays for 32
 * frames or more. */
KERNEL void dsp_cascade(FS_KERNEL_PARAMETERS) {
    const struct fs_dsp_call *call = args->more;
    const size_t width = call->width, sections = (size_t)call->words[0];
    bool serial = !call->ports[1].mask || last - first < 32;
    for (size_t k = 0; k < 5 * sections; k++)
        serial |= call->ports[2 + k].mask != 0;
    if (serial) {
        cascade_serial(call, last - first);
        return;
    }
    float coefficients[5 * FS_DSP_CASCADE] = {0};
    for (size_t lane = 0; lane < sections * width; lane++)
        UNROLLED (k, 5)
            coefficients[(size_t)k * FS_DSP_CASCADE + lane] =
                call->ports[2 + 5 * (lane >> __builtin_ctzll(width)) + (size_t)k].data[lane & (width - 1)];
    if (LANES < FS_DSP_CASCADE && sections * width <= LANES)
        cascade(call, coefficients, last - first, 1);
    else
        cascade(call, coefficients, last - first, FS_DSP_CASCADE / LANES);
}

#undef EACH_LINK
#undef INPUT
#undef RECURRENCE
