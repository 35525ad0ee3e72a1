/* This function is exported for the Python package, and is no part of the ABI. */
#ifndef FS_OPS_CONSTANTS_H
#define FS_OPS_CONSTANTS_H

#include "fatsimd.h"

/* JSON: the limits and sizes that the library was compiled with, so that Python need not restate them.
 * fatsimd/_native/constants.py explains each. It neither detects the CPU nor reads the environment. */
FATSIMD_API fatsimd_status fatsimd_constants(char *json, size_t capacity, size_t *length);

#endif
