#include "isa/avx512.h"

#include "kernels/llm/activations/vector.h"

const struct fs_kernel_entry fs_activations_avx512[] = {ACTIVATIONS_KERNELS{0}};
