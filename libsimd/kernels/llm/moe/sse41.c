#include "isa/sse41.h"

#include "kernels/llm/moe/vector.h"

const struct fs_kernel_entry fs_moe_sse41[] = {MOE_KERNELS{0}};
