#include "isa/neon.h"

#include "kernels/formats/convert/vector.h"

const struct fs_kernel_entry fs_convert_neon[] = {CONVERT_KERNELS{0}};
