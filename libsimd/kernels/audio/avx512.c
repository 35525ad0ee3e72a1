#include "isa/avx512.h"
#include "kernels/kernel.h"

INLINE vf vf_floor(vf x) { return _mm512_floor_ps(x); }
INLINE vf vf_sqrt(vf x) { return _mm512_sqrt_ps(x); }

#include "kernels/audio/vector.h"

const struct fs_kernel_entry fs_audio_avx512[] = {FS_DSP_KERNELS(FS_DSP_ENTRY){0}};
