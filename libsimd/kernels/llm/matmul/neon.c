#include "isa/neon.h"

#include "kernels/llm/matmul/dots/smlal.h"
#include "kernels/llm/matmul/floating.h"
#include "kernels/llm/matmul/integer.h"

const struct fs_kernel_entry fs_matmul_neon[] = {FLOAT_MATMUL_KERNELS INTEGER_MATMUL_KERNELS{0}};
