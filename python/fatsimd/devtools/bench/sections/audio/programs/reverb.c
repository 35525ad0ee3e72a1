enum { RING = 4096 };
/* The padding keeps the lines in different sets of the cache. */
static float rings[lines][RING + 16], damped[lines];
static unsigned back[lines], now;

void start(void) {
    for (int i = 0; i < lines; i++)
        back[i] = (unsigned)lengths[i];
}

static inline void hadamard4(float *v, int stride) {
    float a = v[0] + v[stride], b = v[0] - v[stride];
    float c = v[2 * stride] + v[3 * stride], d = v[2 * stride] - v[3 * stride];
    v[0] = a + c;
    v[stride] = b + d;
    v[2 * stride] = a - c;
    v[3 * stride] = b - d;
}

void process(int frames, float **in, float **out) {
    for (int n = 0; n < frames; n++, now++) {
        float x[2] = {in[0][n], in[1][n]}, v[lines];
        for (int side = 0; side < 2; side++) {
            float wet = 0;
            for (int i = side; i < lines; i += 2) {
                float end = rings[i][(now - back[i]) % RING];
                wet += end;
                v[i] = damped[i] = damped[i] * poles[i] + end * gains[i];
            }
            out[side][n] = x[side] * (1 - mix) + wet * mix;
        }
        for (int i = 0; i < 4; i++)
            hadamard4(v + 4 * i, 1);
        for (int i = 0; i < 4; i++)
            hadamard4(v + i, 4);
        for (int i = 0; i < lines; i++)
            rings[i][now % RING] = v[i] + x[i & 1] * feeds[i];
    }
}
