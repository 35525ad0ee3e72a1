#include "isa/neon.h"

#include "kernels/llm/attention/vector.h"

const struct fs_kernel_entry fs_attention_neon[] = {ATTENTION_KERNELS{0}};
