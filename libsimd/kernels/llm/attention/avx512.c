#include "isa/avx512.h"

#include "kernels/llm/attention/vector.h"

const struct fs_kernel_entry fs_attention_avx512[] = {ATTENTION_KERNELS{0}};
