/* Zeroed memory aligned to a cache line. Large blocks are carved from shared mappings, so that
 * matrices of any size lie in huge pages without each being rounded up to one. */
#ifndef FS_BASE_MEMORY_H
#define FS_BASE_MEMORY_H

#include "fatsimd.h"

/* NULL on failure, with this thread's message naming `what`. Takes the library's lock. */
void *fs_allocate(size_t bytes, const char *what);
void fs_free(void *data);

/* The same, but the caller keeps the record, so no page is touched: fs_allocate's record, just before
 * the data, commits a whole huge page. */
struct fs_memory {
    void *data;    /* NULL on failure */
    void *owner;   /* what calloc returned, or the mapping */
    size_t mapped; /* the block's size if it is in a mapping, else 0 */
};

struct fs_memory fs_reserve(size_t bytes, const char *what);
void fs_release(struct fs_memory memory); /* also takes the record of a failure */

#endif
