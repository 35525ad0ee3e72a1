#include "isa/avx2.h"

#include "kernels/formats/convert/vector.h"

const struct fs_kernel_entry fs_convert_avx2[] = {CONVERT_KERNELS{0}};
