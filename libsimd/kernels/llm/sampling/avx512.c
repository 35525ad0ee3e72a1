#include "isa/avx512.h"

#include "kernels/llm/sampling/vector.h"

const struct fs_kernel_entry fs_sampling_avx512[] = {SAMPLING_KERNELS{0}};
