#include "isa/sse41.h"

#include "kernels/llm/attention/vector.h"

const struct fs_kernel_entry fs_attention_sse41[] = {ATTENTION_KERNELS{0}};
