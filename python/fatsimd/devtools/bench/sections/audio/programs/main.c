/* Times a peer: main CHANNELS FRAMES SECONDS INPUT OUTPUT. Both files are float32, channel after channel.
 * The first pass over the clip warms up and is written out. Each later one prints its seconds. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { BLOCK = 512 };

void start(void);
void process(int frames, float **in, float **out);

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static double pass(size_t frames, float *input, float *output) {
    double began = now();
    for (size_t at = 0; at < frames; at += BLOCK) {
        float *in[] = {input + at, input + frames + at}, *out[] = {output + at, output + frames + at};
        process(frames - at < BLOCK ? (int)(frames - at) : BLOCK, in, out);
    }
    return now() - began;
}

int main(int count, char **words) {
    if (count != 6)
        return 2;
    size_t channels = strtoul(words[1], NULL, 10), frames = strtoul(words[2], NULL, 10);
    float *input = calloc(2 * frames, sizeof(float)), *output = calloc(2 * frames, sizeof(float));
    FILE *source = fopen(words[4], "rb"), *sink = fopen(words[5], "wb");
    if (!input || !output || !source || !sink)
        return 1;
    if (fread(input, sizeof(float), channels * frames, source) != channels * frames)
        return 1;
    start();
    pass(frames, input, output);
    if (fwrite(output, sizeof(float), 2 * frames, sink) != 2 * frames || fclose(sink))
        return 1;
    for (double left = atof(words[3]); left >= 0;) {
        double seconds = pass(frames, input, output);
        printf("%.9f\n", seconds);
        left -= seconds + 1e-9;
    }
    return 0;
}
