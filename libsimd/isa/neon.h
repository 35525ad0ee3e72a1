#define TARGET_NAME "neon"
#define TARGET /* the baseline has it */
#include "isa/arm/q.h"

/* A dot takes two registers, so three tokens by four vectors fill 24. */
enum { NARROW_NR = 3, WIDE_NR = 2 };

/* What a step costs: an SMLAL for each half of a vector. Only the probe of the peak uses this form. */
INLINE vi narrow_step(vi dot, vi codes, vi x) {
    int16x8_t sum = vmlal_s8((int16x8_t)dot, vget_low_s8((int8x16_t)codes), vget_low_s8((int8x16_t)x));
    return (vi)vmlal_high_s8(sum, (int8x16_t)codes, (int8x16_t)x);
}
