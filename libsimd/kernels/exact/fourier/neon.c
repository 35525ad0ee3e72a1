#include "isa/neon.h"

#include "isa/arm/q_doubles.h"
#include "kernels/exact/fourier/passes.h"

const struct fs_kernel_entry fs_fourier_neon[] = {{"wide_fft", fft}, {0}};
