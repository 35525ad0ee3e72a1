#include "isa/sse41.h"

#include "isa/x86/xmm_doubles.h"
#include "kernels/exact/fourier/passes.h"

const struct fs_kernel_entry fs_fourier_sse41[] = {{"wide_fft", fft}, {0}};
