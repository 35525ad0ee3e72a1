#include "isa/avx2.h"

#include "isa/x86/ymm_doubles.h"
#include "kernels/exact/fourier/passes.h"

const struct fs_kernel_entry fs_fourier_avx2[] = {{"wide_fft", fft}, {0}};
