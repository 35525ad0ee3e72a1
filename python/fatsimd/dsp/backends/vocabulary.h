/* The vector vocabulary of generated code, for gcc and clang. It is pasted once for each LANES and TARGET, so
 * its names are listed in libsimd/kernels/audio/names.txt. NATIVE says that TARGET has SSE4.1 or more. */
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int32_t vi __attribute__((vector_size(4 * LANES)));
typedef uint32_t vu __attribute__((vector_size(4 * LANES)));
typedef vf vf_unaligned __attribute__((aligned(1), may_alias));

INLINE vf vf_load(const float *from) { return *(const vf_unaligned *)from; }
INLINE void vf_store(float *to, vf x) { *(vf_unaligned *)to = x; }
INLINE vi vi_splat(int32_t x) { return x + (vi){0}; }
INLINE vf vf_splat(float x) { return x - (vf){0}; }
INLINE vf vf_from_int(vi x) { return __builtin_convertvector(x, vf); }
INLINE vi vi_truncate(vf x) { return __builtin_convertvector(x, vi); }
INLINE vf vf_select(vi mask, vf yes, vf no) { return (vf)((mask & (vi)yes) | (~mask & (vi)no)); }
INLINE vf vf_abs(vf x) { return (vf)((vi)x & 0x7fffffff); }

INLINE vi vi_lane_numbers(void) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (vi)vf_load((const float *)(const void *)numbers);
}

INLINE vf vf_swap(vf x, int distance) {
#if defined(__clang__)
    vf swapped = x;
    UNROLLED (lane, LANES)
        swapped[lane] = x[lane ^ distance];
    return swapped;
#else
    return __builtin_shuffle(x, vi_lane_numbers() ^ distance);
#endif
}

#if NATIVE
INLINE vf vf_min(vf a, vf b) { return MM(min_ps)(a, b); }
INLINE vf vf_max(vf a, vf b) { return MM(max_ps)(a, b); }
INLINE vf vf_sqrt(vf x) { return MM(sqrt_ps)(x); }
INLINE vf vf_floor(vf x) { return MM(floor_ps)(x); }
#else
INLINE vf vf_min(vf a, vf b) { return vf_select(a < b, a, b); }
INLINE vf vf_max(vf a, vf b) { return vf_select(a > b, a, b); }

INLINE vf vf_sqrt(vf x) {
    UNROLLED (lane, LANES)
        x[lane] = __builtin_sqrtf(x[lane]);
    return x;
}

/* Adding 2^23 rounds to a whole number. From there on every float is one. */
INLINE vf vf_floor(vf x) {
    const vf near = (vf)((vi)(vf_abs(x) + 0x1p23f - 0x1p23f) | ((vi)x & INT32_MIN));
    return vf_select(vf_abs(x) < 0x1p23f, vf_select(near > x, near - 1, near), x);
}
#endif
