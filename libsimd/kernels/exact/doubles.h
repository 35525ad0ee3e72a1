/* The float64 vocabulary of whichever isa/ header came first. */
#if defined(__aarch64__)
#include "isa/arm/q_doubles.h"
#elif LANES == 16
#include "isa/x86/zmm_doubles.h"
#elif LANES == 8
#include "isa/x86/ymm_doubles.h"
#else
#include "isa/x86/xmm_doubles.h"
#endif
