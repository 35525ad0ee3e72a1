#include "kernels/llm/matmul/dots/broadcast_steps.h"

INLINE void dot_of_groups(DOT_PARAMETERS) { broadcast_dots(p, segment, first, bias, dots); }
