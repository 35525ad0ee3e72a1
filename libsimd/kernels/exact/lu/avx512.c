#include "isa/avx512.h"

#include "isa/x86/zmm_doubles.h"
#include "kernels/exact/lu/vector.h"

const struct fs_kernel_entry fs_lu_avx512[] = {LU_KERNELS{0}};
