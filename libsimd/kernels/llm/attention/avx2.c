#include "isa/avx2.h"

#include "kernels/llm/attention/vector.h"

const struct fs_kernel_entry fs_attention_avx2[] = {ATTENTION_KERNELS{0}};
