/* The inner loop is over voices, so that the CPU overlaps their recurrences. Branches skip the PolyBLEP away
 * from the jump, and the stages of the envelope that are not in use. */
static struct voice {
    float phase, beat, age, level, state[4];
} all[voices];

void start(void) {}

static inline float advance(float *phase, float step) {
    float now = *phase;
    *phase = now + step >= 1 ? now + step - 1 : now + step;
    return now;
}

static inline float saw(struct voice *voice, int i) {
    float phase = advance(&voice->phase, steps[i]), y = 2 * phase - 1;
    if (phase < steps[i]) {
        float after = 1 - phase * periods[i];
        y += after * after;
    } else if (1 - phase < steps[i]) {
        float before = 1 - (1 - phase) * periods[i];
        y -= before * before;
    }
    return y;
}

static inline float stage(float *state, float x, float gain, float keep) {
    float y = x * gain + *state * keep;
    *state = y + y - *state;
    return y;
}

static inline float ladder(float *s, int i, float x) {
    float g = gains[i], keep = keeps[i];
    float y = (x - (((s[0] * g + s[1]) * g + s[2]) * g + s[3]) * resonances[i]) * scales[i];
    y = y < -1.5f ? -1.5f : y > 1.5f ? 1.5f : y;
    y -= y * y * (y * (4.0f / 27));
    return stage(s + 3, stage(s + 2, stage(s + 1, stage(s, y, g, keep), g, keep), g, keep), g, keep);
}

static inline float adsr(struct voice *voice, int held) {
    if (!held) {
        voice->age = 0;
        return voice->level *= release;
    }
    if (voice->age < attack)
        return voice->level += (1 - voice->level) / (attack - voice->age++);
    return voice->level = sustain + (voice->level - sustain) * decay;
}

void process(int frames, float **in, float **out) {
    for (int n = 0; n < frames; n++) {
        float left = 0, right = 0;
        for (int i = 0; i < voices; i++) {
            struct voice *voice = all + i;
            float y =
                ladder(voice->state, i, saw(voice, i)) * adsr(voice, advance(&voice->beat, beats[i]) < 0.5f);
            left += y * lefts[i];
            right += y * rights[i];
        }
        out[0][n] = left;
        out[1][n] = right;
    }
}
