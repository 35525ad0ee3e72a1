/* The vector form of wide_fft. The build makes the tables fs_fourier_sse41, fs_fourier_avx2,
 * fs_fourier_avx512 and fs_fourier_neon from it. */
#include "kernels/exact/doubles.h"
#include "kernels/exact/fourier/passes.h"

#define FOURIER_KERNELS {"wide_fft", fft},
