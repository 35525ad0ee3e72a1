#include "isa/avx512.h"

#include "isa/x86/zmm_doubles.h"
#include "kernels/exact/sums/vector.h"

const struct fs_kernel_entry fs_sums_avx512[] = {SUMS_KERNELS{0}};
