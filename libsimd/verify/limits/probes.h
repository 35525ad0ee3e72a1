/* Loops that do nothing but saturate one part of the machine. They compute no result, so they are not
 * in the registry. The build makes a set of them for every instruction set, from vector.c.in. */
#ifndef FS_VERIFY_LIMITS_PROBES_H
#define FS_VERIFY_LIMITS_PROBES_H

#include <stddef.h>
#include <stdint.h>

/* One stream leaves the prefetchers short of requests. A product of one row also reads four panels. */
enum { FS_READ_STREAMS = 4 };

struct fs_probes {
    /* Each returns the multiply-adds that it did. NULL without a vector unit. */
    size_t (*float32)(size_t steps);
    size_t (*int8)(size_t steps);
    /* Reads FS_READ_STREAMS neighbouring stretches side by side. `stretch` is whole cache lines. */
    void (*read)(const uint8_t *data, size_t stretch);
};

#endif
