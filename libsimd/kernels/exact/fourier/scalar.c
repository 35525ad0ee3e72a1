/* fs_fourier_scalar: the reference for wide_fft, which is the vector body on one lane. The bits depend on
 * which products are truncated, so no simpler algorithm gives the same ones. The tests compare it with
 * mpmath. */
#include "kernels/exact/fourier/fourier.h"

#define INLINE FS_INLINE
#define KERNEL static __attribute__((noinline))
#define UNROLLED(i, count) for (int i = 0; i < (int)(count); i++)

enum { DOUBLES = 1 };

typedef double vd __attribute__((vector_size(8)));
typedef int64_t vl __attribute__((vector_size(8)));
typedef float vf_half __attribute__((vector_size(4)));

INLINE vd vd_splat(double x) { return (vd){x}; }
INLINE vd vd_abs(vd x) { return (vd){__builtin_fabs(x[0])}; }
INLINE vd vd_multiply_add(vd a, vd b, vd c) { return a * b + c; }
INLINE vd vd_load_f32(const void *from) { return (vd){*(const float *)from}; }
INLINE void vd_store_f32(void *to, vd x) { *(float *)to = (float)x[0]; }

#include "kernels/exact/fourier/passes.h"

const struct fs_kernel_entry fs_fourier_scalar[] = {{"wide_fft", fft}, {0}};
