#include "isa/avx512.h"

#include "kernels/formats/convert/vector.h"

const struct fs_kernel_entry fs_convert_avx512[] = {CONVERT_KERNELS{0}};
