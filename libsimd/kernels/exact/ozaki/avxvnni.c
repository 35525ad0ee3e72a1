#include "isa/avxvnni.h"

#include "kernels/exact/ozaki/vnni.h"

const struct fs_kernel_entry fs_ozaki_avxvnni[] = {{"ozaki_products.int8", products}, {0}};
