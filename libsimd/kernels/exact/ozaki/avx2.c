#include "isa/avx2.h"

#include "isa/x86/ymm_doubles.h"
#include "kernels/exact/ozaki/madd.h"
#include "kernels/exact/ozaki/vector.h"

const struct fs_kernel_entry fs_ozaki_avx2[] = {OZAKI_KERNELS{0}};
