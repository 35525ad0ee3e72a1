/* The inner loop is over bands, so that the CPU overlaps their recurrences. */
static struct band {
    float b0, b1, b2, a1, a2, gain, state[2][2];
} bank[bands];

void start(void) {
    for (int i = 0; i < bands; i++)
        bank[i] = (struct band){b0[i], b1[i], b2[i], a1[i], a2[i], gains[i], {{0}}};
}

static inline float biquad(const struct band *band, float *state, float x) {
    float y = band->b0 * x + state[0];
    state[0] = band->b1 * x + state[1] - band->a1 * y;
    state[1] = band->b2 * x - band->a2 * y;
    return y;
}

void process(int frames, float **in, float **out) {
    for (int n = 0; n < frames; n++) {
        float x = in[0][n], sum = 0;
        for (struct band *band = bank; band < bank + bands; band++)
            sum += band->gain * biquad(band, band->state[1], biquad(band, band->state[0], x));
        out[0][n] = sum;
    }
}
