#ifndef FS_BASE_STATUS_H
#define FS_BASE_STATUS_H

#include "fatsimd.h"

enum { FS_MESSAGE_BYTES = 512 };

/* Sets this thread's message. The arguments may include fatsimd_error() itself. */
#if defined(__MINGW32__) && !defined(__clang__)
__attribute__((format(gnu_printf, 1, 2)))
#else
__attribute__((format(printf, 1, 2)))
#endif
void fs_set_error(const char *format, ...);

/* Checks a caller's struct that starts with its size. One from a newer header is accepted if it leaves
 * the fields beyond the `known` bytes zero. */
fatsimd_status fs_check_struct(const void *given, size_t known, const char *what);

#define FS_FAIL(status, ...) (fs_set_error(__VA_ARGS__), (status))

#define FS_REQUIRE(condition, ...)                                                                           \
    do {                                                                                                     \
        if (!(condition))                                                                                    \
            return FS_FAIL(FATSIMD_INVALID, __VA_ARGS__);                                                    \
    } while (0)

#define FS_TRY(call)                                                                                         \
    do {                                                                                                     \
        fatsimd_status tried = (call);                                                                       \
        if (tried != FATSIMD_OK)                                                                             \
            return tried;                                                                                    \
    } while (0)

#endif
