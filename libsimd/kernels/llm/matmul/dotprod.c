#include "isa/dotprod.h"

#include "kernels/llm/matmul/dots/sdot.h"
INLINE void dot_of_groups(DOT_PARAMETERS) { sdot_dots(p, segment, first, bias, dots); }
#include "kernels/llm/matmul/integer.h"

const struct fs_kernel_entry fs_matmul_dotprod[] = {INTEGER_MATMUL_KERNELS{0}};
