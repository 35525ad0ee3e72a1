#include "isa/sse41.h"

#include "isa/x86/xmm_doubles.h"
#include "kernels/exact/lu/vector.h"

const struct fs_kernel_entry fs_lu_sse41[] = {LU_KERNELS{0}};
