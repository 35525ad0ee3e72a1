#include "isa/avx512.h"

#include "isa/x86/zmm_doubles.h"
#include "kernels/exact/fourier/passes.h"

const struct fs_kernel_entry fs_fourier_avx512[] = {{"wide_fft", fft}, {0}};
