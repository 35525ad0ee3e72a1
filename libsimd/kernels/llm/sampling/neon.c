#include "isa/neon.h"

#include "kernels/llm/sampling/vector.h"

const struct fs_kernel_entry fs_sampling_neon[] = {SAMPLING_KERNELS{0}};
