#ifndef FS_KERNELS_SAMPLING_SAMPLE_H
#define FS_KERNELS_SAMPLING_SAMPLE_H

#include "kernels/kernel.h"

FS_INLINE size_t fs_sample_scratch(size_t width) { return width * sizeof(uint64_t); }

fs_kernel_function fs_sample;

#endif
