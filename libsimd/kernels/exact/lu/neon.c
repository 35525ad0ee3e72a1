#include "isa/neon.h"

#include "isa/arm/q_doubles.h"
#include "kernels/exact/lu/vector.h"

const struct fs_kernel_entry fs_lu_neon[] = {LU_KERNELS{0}};
