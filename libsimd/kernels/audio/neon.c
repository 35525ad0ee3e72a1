#include "isa/neon.h"
#include "kernels/kernel.h"

INLINE vf vf_floor(vf x) { return (vf)vrndmq_f32((float32x4_t)x); }
INLINE vf vf_sqrt(vf x) { return (vf)vsqrtq_f32((float32x4_t)x); }

#include "kernels/audio/vector.h"

const struct fs_kernel_entry fs_audio_neon[] = {FS_DSP_KERNELS(FS_DSP_ENTRY){0}};
