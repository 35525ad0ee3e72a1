#include "isa/avx2.h"

#include "isa/x86/ymm_doubles.h"
#include "kernels/exact/sums/vector.h"

const struct fs_kernel_entry fs_sums_avx2[] = {SUMS_KERNELS{0}};
