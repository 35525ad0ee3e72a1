#include "isa/avx512.h"

#include "isa/x86/zmm_doubles.h"
#include "kernels/exact/ozaki/madd.h"
#include "kernels/exact/ozaki/vector.h"

const struct fs_kernel_entry fs_ozaki_avx512[] = {OZAKI_KERNELS{0}};
