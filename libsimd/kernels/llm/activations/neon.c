#include "isa/neon.h"

#include "kernels/llm/activations/vector.h"

const struct fs_kernel_entry fs_activations_neon[] = {ACTIVATIONS_KERNELS{0}};
