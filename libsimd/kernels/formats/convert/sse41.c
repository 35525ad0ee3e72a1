#include "isa/sse41.h"

#include "kernels/formats/convert/vector.h"

const struct fs_kernel_entry fs_convert_sse41[] = {CONVERT_KERNELS{0}};
