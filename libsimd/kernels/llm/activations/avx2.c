#include "isa/avx2.h"

#include "kernels/llm/activations/vector.h"

const struct fs_kernel_entry fs_activations_avx2[] = {ACTIVATIONS_KERNELS{0}};
