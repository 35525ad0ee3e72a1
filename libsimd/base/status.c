#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static _Thread_local char message[FS_MESSAGE_BYTES];

void fs_set_error(const char *format, ...) {
    char text[sizeof message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    memcpy(message, text, strlen(text) + 1);
}

const char *fatsimd_error(void) { return message; }

fatsimd_status fs_check_struct(const void *given, size_t known, const char *what) {
    enum { MAX_BYTES = 4096 }; /* more is a size that was never set, and must not be read */
    FS_REQUIRE(given, "%s is NULL", what);
    const size_t size = *(const size_t *)given;
    FS_REQUIRE(size >= known && size <= MAX_BYTES, "%s has a size of %zu; set that field to its sizeof", what,
               size);
    for (size_t i = known; i < size; i++)
        if (((const uint8_t *)given)[i])
            return FS_FAIL(FATSIMD_UNSUPPORTED, "%s uses a field of a newer fatsimd", what);
    return FATSIMD_OK;
}
