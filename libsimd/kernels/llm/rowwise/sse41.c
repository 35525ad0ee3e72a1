#include "isa/sse41.h"

#include "kernels/llm/rowwise/vector.h"

const struct fs_kernel_entry fs_rowwise_sse41[] = {ROWWISE_KERNELS{0}};
