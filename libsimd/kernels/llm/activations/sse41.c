#include "isa/sse41.h"

#include "kernels/llm/activations/vector.h"

const struct fs_kernel_entry fs_activations_sse41[] = {ACTIVATIONS_KERNELS{0}};
