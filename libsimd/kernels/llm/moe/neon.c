#include "isa/neon.h"

#include "kernels/llm/moe/vector.h"

const struct fs_kernel_entry fs_moe_neon[] = {MOE_KERNELS{0}};
