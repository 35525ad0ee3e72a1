#include "isa/dotprod.h"

#include "kernels/llm/matmul/dots/sdot.h"
#include "kernels/llm/matmul/integer.h"

const struct fs_kernel_entry fs_matmul_dotprod[] = {INTEGER_MATMUL_KERNELS{0}};
