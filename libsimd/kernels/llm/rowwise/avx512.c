#include "isa/avx512.h"

#include "kernels/llm/rowwise/vector.h"

const struct fs_kernel_entry fs_rowwise_avx512[] = {ROWWISE_KERNELS{0}};
