#include "isa/avx512.h"

#include "kernels/llm/moe/vector.h"

const struct fs_kernel_entry fs_moe_avx512[] = {MOE_KERNELS{0}};
