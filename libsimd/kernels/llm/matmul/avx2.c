#include "isa/avx2.h"

#include "kernels/llm/matmul/dots/broadcast.h"
#include "kernels/llm/matmul/floating.h"
#include "kernels/llm/matmul/integer.h"

const struct fs_kernel_entry fs_matmul_avx2[] = {FLOAT_MATMUL_KERNELS INTEGER_MATMUL_KERNELS{0}};
