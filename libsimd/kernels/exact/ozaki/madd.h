/* int16 with pmaddwd. */
#include "kernels/exact/ozaki/tile.h"

INLINE vi product_step(vi sum, vi b, vi a) { return (vi)((vu)sum + (vu)vi_dot_pairs(b, a)); }

#include "kernels/exact/ozaki/broadcast.h"
