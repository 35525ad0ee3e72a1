#include "isa/avx512vnni.h"

#include "kernels/llm/matmul/dots/broadcast.h"
#include "kernels/llm/matmul/integer.h"

const struct fs_kernel_entry fs_matmul_avx512vnni[] = {INTEGER_MATMUL_KERNELS{0}};
