#include "isa/sse41.h"

#include "kernels/llm/sampling/vector.h"

const struct fs_kernel_entry fs_sampling_sse41[] = {SAMPLING_KERNELS{0}};
