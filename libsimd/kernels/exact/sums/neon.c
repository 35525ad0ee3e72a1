#include "isa/neon.h"

#include "isa/arm/q_doubles.h"
#include "kernels/exact/sums/vector.h"

const struct fs_kernel_entry fs_sums_neon[] = {SUMS_KERNELS{0}};
