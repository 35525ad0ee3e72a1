#include "isa/i8mm.h"

#include "kernels/llm/matmul/dots/smmla.h"
#include "kernels/llm/matmul/integer.h"

const struct fs_kernel_entry fs_matmul_i8mm[] = {INTEGER_MATMUL_KERNELS{0}};
