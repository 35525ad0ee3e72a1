#include "isa/avx2.h"

#include "kernels/llm/moe/vector.h"

const struct fs_kernel_entry fs_moe_avx2[] = {MOE_KERNELS{0}};
