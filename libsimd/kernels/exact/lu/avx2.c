#include "isa/avx2.h"

#include "isa/x86/ymm_doubles.h"
#include "kernels/exact/lu/vector.h"

const struct fs_kernel_entry fs_lu_avx2[] = {LU_KERNELS{0}};
