#define TARGET_NAME "amx"
#define TARGET_FEATURES "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,amx-tile,amx-int8"
#define VNNI_NR 16 /* a tile's rows */
#include "isa/x86/zmm.h"
#include "isa/x86/zmm_vnni.h"
