#include "isa/sse41.h"
#include "kernels/kernel.h"

INLINE vf vf_floor(vf x) { return _mm_floor_ps(x); }
INLINE vf vf_sqrt(vf x) { return _mm_sqrt_ps(x); }

#include "kernels/audio/vector.h"

const struct fs_kernel_entry fs_audio_sse41[] = {FS_DSP_KERNELS(FS_DSP_ENTRY){0}};
