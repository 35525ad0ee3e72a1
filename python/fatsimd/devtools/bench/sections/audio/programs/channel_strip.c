/* The limiter has what suits scalar code: van Herk's sliding maximum, and a running sum. */
#include <math.h>

static float states[2][sections][2], reduction;
static float waiting[2][window], excesses[window + 1], terms[window], since_wrap, held;
static double total;
static int at;

void start(void) {}

static inline float larger(float a, float b) { return a > b ? a : b; }

static inline float equalize(float (*state)[2], float x) {
    for (int i = 0; i < sections; i++) {
        float y = b0[i] * x + state[i][0];
        state[i][0] = b1[i] * x + state[i][1] - a1[i] * y;
        state[i][1] = b2[i] * x - a2[i] * y;
        x = y;
    }
    return x;
}

static inline float compressor_gain(float level) {
    float wanted = larger(logf(larger(level, 1e-10f)) - threshold, 0) * slope;
    reduction = wanted + (reduction - wanted) * (reduction < wanted ? attack : release);
    return expf(-reduction);
}

static inline float limiter_gain(float level) {
    excesses[at] = larger(level - ceiling, 0);
    since_wrap = larger(since_wrap, excesses[at]);
    float most = larger(since_wrap, excesses[at + 1]);
    held = larger(most, most + (held - most) * recovery);
    total += held - terms[at];
    terms[at] = held;
    if (++at == window) {
        for (int i = window - 1; i > 0; i--)
            excesses[i] = larger(excesses[i], excesses[i + 1]);
        at = 0;
        since_wrap = 0;
    }
    return ceiling / ((float)total * (1.0f / window) + ceiling);
}

void process(int frames, float **in, float **out) {
    for (int n = 0; n < frames; n++) {
        float left = equalize(states[0], in[0][n]), right = equalize(states[1], in[1][n]);
        float gain = drive * compressor_gain(larger(fabsf(left), fabsf(right)));
        waiting[0][at] = left = tanhf(left * gain);
        waiting[1][at] = right = tanhf(right * gain);
        gain = limiter_gain(larger(fabsf(left), fabsf(right)));
        for (int side = 0; side < 2; side++) {
            float y = larger(waiting[side][at] * gain, -ceiling);
            out[side][n] = y < ceiling ? y : ceiling;
        }
    }
}
