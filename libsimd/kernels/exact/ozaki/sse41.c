#include "isa/sse41.h"

#include "isa/x86/xmm_doubles.h"
#include "kernels/exact/ozaki/madd.h"
#include "kernels/exact/ozaki/vector.h"

const struct fs_kernel_entry fs_ozaki_sse41[] = {OZAKI_KERNELS{0}};
