#include "isa/avx512vnni.h"

#include "kernels/exact/ozaki/vnni.h"

const struct fs_kernel_entry fs_ozaki_avx512vnni[] = {{"ozaki_products.int8", products}, {0}};
