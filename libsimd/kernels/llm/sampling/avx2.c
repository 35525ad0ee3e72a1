#include "isa/avx2.h"

#include "kernels/llm/sampling/vector.h"

const struct fs_kernel_entry fs_sampling_avx2[] = {SAMPLING_KERNELS{0}};
