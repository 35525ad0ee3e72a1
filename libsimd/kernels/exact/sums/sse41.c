#include "isa/sse41.h"

#include "isa/x86/xmm_doubles.h"
#include "kernels/exact/sums/vector.h"

const struct fs_kernel_entry fs_sums_sse41[] = {SUMS_KERNELS{0}};
