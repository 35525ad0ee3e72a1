/* What every audio program's source starts with, in the dialect of fatsimd/gpu/prelude.h. The operations
 * are those of libsimd/kernels/audio/scalar.c. */

/* A CPU does best with groups of one item. PoCL 3.1 also aborts on some loops around barriers. */
#ifdef ONE_ITEM
#undef BARRIER
#undef GROUP_SIZE
#undef IN_GROUP
#define BARRIER()
#define GROUP_SIZE 1
#define IN_GROUP 0
#endif

#define PARAMETERS                                                                                           \
    GLOBAL float *memories, GLOBAL const uint32_t *RESTRICT words, GLOBAL const float *RESTRICT table,       \
        GLOBAL const float *RESTRICT parameters, GLOBAL const float *RESTRICT input,                         \
        GLOBAL float *RESTRICT output, GLOBAL uint32_t *RESTRICT faulty, uint32_t first, uint32_t frames,    \
        uint32_t slices, uint32_t setting

/* A clip has `slices` groups, and FLOATS of memory for its rings. */
#define CLIP ((uint64_t)(GROUP / slices))
#define SLICE (GROUP % slices)
#define MEMORY (memories + CLIP * FLOATS)
#define PARALLEL_FOR(i, count) for (uint32_t i = IN_GROUP; i < (count); i += GROUP_SIZE)

FUNCTION uint32_t min_u32(uint32_t a, uint32_t b) { return a < b ? a : b; }
FUNCTION int is_finite(float x) { return (float_bits(x) & 0x7fffffff) < 0x7f800000; }
FUNCTION float without_tiny(float x) { return fabsf(x) < TINY ? 0.0f : x; }

FUNCTION float op_copy(float a) { return a; }
FUNCTION float op_neg(float a) { return -a; }
FUNCTION float op_abs(float a) { return fabsf(a); }
FUNCTION float op_sqrt(float a) { return sqrtf(a); }
FUNCTION float op_floor(float a) { return floorf(a); }
FUNCTION float op_clean(float a) { return is_finite(a) ? without_tiny(a) : 0.0f; }
FUNCTION float op_pow2(float a) { return bits_float(float_bits(a + (0x1.8p23f + 127)) << 23); }
FUNCTION float op_exponent(float a) { return (float)((int32_t)(float_bits(a) >> 23 & 0xff) - 127); }
FUNCTION float op_mantissa(float a) { return bits_float((float_bits(a) & 0x7fffff) | 0x3f800000); }
FUNCTION float op_add(float a, float b) { return a + b; }
FUNCTION float op_sub(float a, float b) { return a - b; }
FUNCTION float op_mul(float a, float b) { return a * b; }
FUNCTION float op_div(float a, float b) { return a / b; }
FUNCTION float op_min(float a, float b) { return a < b ? a : b; }
FUNCTION float op_max(float a, float b) { return a > b ? a : b; }
FUNCTION float op_lt(float a, float b) { return a < b ? 1.0f : 0.0f; }
FUNCTION float op_le(float a, float b) { return a <= b ? 1.0f : 0.0f; }
FUNCTION float op_eq(float a, float b) { return a == b ? 1.0f : 0.0f; }
FUNCTION float op_select(float a, float b, float c) { return a != 0 ? b : c; }

FUNCTION uint32_t clipped(float index, float least, float most) {
    return (uint32_t)op_min(op_max(index, least), most);
}

FUNCTION float at_tick(float state, uint32_t t) { return t % TICK ? state : op_clean(state); }

FUNCTION uint32_t scrambled(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

FUNCTION float noise_at(float key, uint32_t t) {
    return (float)(scrambled(scrambled(t) + scrambled((uint32_t)key + 1)) >> 8) * 0x1p-23f - 1;
}

FUNCTION float read_input(float x, GLOBAL uint32_t *faulty) {
    if (!is_finite(x))
        *faulty = 1;
    return without_tiny(x);
}

/* Makes every NaN the same. It works on the bits, since a compiler may replace one NaN with another. */
FUNCTION void write_output(GLOBAL float *to, float x, GLOBAL uint32_t *faulty) {
    if (!is_finite(x))
        *faulty = 1;
    *(GLOBAL uint32_t *)to = (float_bits(x) & 0x7fffffff) > 0x7f800000 ? 0x7fc00000 : float_bits(x);
}
