#include "isa/avxvnni.h"

#include "kernels/llm/matmul/dots/broadcast.h"
#include "kernels/llm/matmul/integer.h"

const struct fs_kernel_entry fs_matmul_avxvnni[] = {INTEGER_MATMUL_KERNELS{0}};
