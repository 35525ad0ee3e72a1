#include "isa/neon.h"

#include "kernels/llm/rowwise/vector.h"

const struct fs_kernel_entry fs_rowwise_neon[] = {ROWWISE_KERNELS{0}};
