/* fs_sample: draws an index from a row of probabilities. Sums are in double and in a fixed order. */
#include "kernels/llm/sampling/sample.h"

#include "base/random.h"
#include "fatsimd.h"
#include "kernels/scalar_math.h"

/* Candidates compare as integers: by probability, and then the lower index is the greater. */
static uint64_t candidate(float probability, size_t index) {
    return (uint64_t)bits_of(probability) << 32 | (uint32_t)~index;
}
static float probability_of(uint64_t entry) { return float_of((uint32_t)(entry >> 32)); }
static int32_t index_of(uint64_t entry) { return (int32_t)~(uint32_t)entry; }

/* Puts `entry` at `at` or below it in a heap whose least element is on top. */
static void sift(uint64_t *heap, size_t count, size_t at, uint64_t entry) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        child += child + 1 < count && heap[child + 1] < heap[child];
        if (entry <= heap[child])
            break;
        heap[at] = heap[child];
    }
    heap[at] = entry;
}

/* Moves the `kept` greatest to the front, greatest first. */
static void sort_greatest(uint64_t *entries, size_t count, size_t kept) {
    for (size_t at = kept / 2; at--;)
        sift(entries, kept, at, entries[at]);
    for (size_t i = kept; i < count; i++)
        if (entries[i] > entries[0])
            sift(entries, kept, 0, entries[i]);
    while (kept-- > 1) {
        uint64_t moved = entries[kept];
        entries[kept] = entries[0];
        sift(entries, kept, 0, moved);
    }
}

static double mass_of(const uint64_t *entries, size_t count) {
    double mass = 0;
    for (size_t i = 0; i < count; i++)
        mass += probability_of(entries[i]);
    return mass;
}

/* How many entries it takes to exceed `mass`, or to reach it if `or_equal`; at least one. */
static size_t prefix_of_mass(const uint64_t *entries, size_t count, double mass, bool or_equal) {
    size_t taken = 1;
    for (double sum = probability_of(entries[0]); taken < count && (or_equal ? sum < mass : sum <= mass);)
        sum += probability_of(entries[taken++]);
    return taken;
}

static size_t keep_at_least(uint64_t *entries, size_t count, float least) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t entry = entries[i];
        entries[kept] = entry;
        kept += probability_of(entry) >= least;
    }
    return kept;
}

static double uniform(const fatsimd_sampling *settings) {
    uint64_t state = settings->seed;
    state = fs_random(&state) ^ ((uint64_t)settings->choice << 32 | settings->position);
    return (double)(fs_random(&state) >> 11) * 0x1p-53;
}

static int32_t sample(const fs_f32 *p, size_t width, const fatsimd_sampling *settings, uint64_t *entries) {
    size_t count = 0;
    uint64_t best = 0;
    for (size_t i = 0; i < width; i++)
        if (p[i] > 0) {
            entries[count] = candidate(p[i], i);
            best = entries[count] > best ? entries[count] : best;
            count++;
        }
    if (!count)
        return 0;
    bool top_k = settings->top_k && settings->top_k < count;
    if (top_k) {
        sort_greatest(entries, count, settings->top_k);
        count = settings->top_k;
    }
    if (settings->top_p > 0 && settings->top_p < 1) {
        double mass = mass_of(entries, count);
        if (!top_k) {
            /* The probabilities below this bound add up to less than what top_p drops, so none of them is
             * kept. */
            count = keep_at_least(entries, count, (float)(mass * (1 - settings->top_p) / (double)count / 2));
            sort_greatest(entries, count, count);
        }
        count = count ? prefix_of_mass(entries, count, mass * settings->top_p, true) : 0;
    }
    if (settings->min_p > 0)
        count = keep_at_least(entries, count, settings->min_p * probability_of(best));
    if (!count)
        return index_of(best);
    return index_of(
        entries[prefix_of_mass(entries, count, mass_of(entries, count) * uniform(settings), false) - 1]);
}

void fs_sample(FS_KERNEL_PARAMETERS) {
    for (size_t row = first; row < last; row++) {
        fatsimd_sampling settings;
        memcpy(&settings, fs_row(args->in[1], row), sizeof settings);
        *(fs_i32 *)fs_row(args->out, row) = sample(fs_row(args->in[0], row), args->width, &settings, scratch);
    }
}
