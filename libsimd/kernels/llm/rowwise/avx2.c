#include "isa/avx2.h"

#include "kernels/llm/rowwise/vector.h"

const struct fs_kernel_entry fs_rowwise_avx2[] = {ROWWISE_KERNELS{0}};
