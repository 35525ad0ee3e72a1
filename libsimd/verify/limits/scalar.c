#include "base/sizes.h"
#include "verify/limits/probes.h"

#include <string.h>

static void probe_read(const uint8_t *data, size_t stretch) {
    uint64_t seen = 0, word;
    for (size_t line = 0; line < stretch; line += FS_LINE)
        for (size_t stream = 0; stream < FS_READ_STREAMS; stream++)
            for (size_t at = 0; at < FS_LINE; at += sizeof word) {
                memcpy(&word, data + stream * stretch + line + at, sizeof word);
                seen ^= word;
            }
    __asm__ volatile("" : : "r"(seen));
}

const struct fs_probes fs_probes_scalar = {NULL, NULL, probe_read};
