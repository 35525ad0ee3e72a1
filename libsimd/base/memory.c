#include "base/memory.h"

#include "base/os.h"
#include "base/sizes.h"
#include "base/status.h"

#include <stdlib.h>

/* AddressSanitizer only sees the edges of what malloc gave, and must be told of the slack that
 * alignment leaves. */
#define MAPPED_FROM (FS_ADDRESS_SANITIZER ? SIZE_MAX : (size_t)128 << 10)

enum { SHARED_MAPPING_BYTES = 64 << 20 };

/* It lies in the first cache line of its mapping. Space is handed out once and never reused, so it is still
 * zero. */
struct mapping {
    size_t bytes, used, released, blocks;
};

static struct mapping *current;

static struct mapping *new_mapping(size_t bytes) {
    bytes = fs_round_up(bytes, FS_HUGE_PAGE);
    struct mapping *mapping = fs_map(bytes);
    if (mapping)
        *mapping = (struct mapping){.bytes = bytes, .used = FS_LINE};
    return mapping;
}

/* Leaves a free cache line before the block, as calloc's path does. */
static struct fs_memory carve(size_t bytes) {
    size_t need = fs_add(fs_round_up(bytes, FS_LINE), FS_LINE);
    char *data = NULL;
    fs_lock();
    struct mapping *mapping = current;
    if (need > SHARED_MAPPING_BYTES / 2)
        mapping = new_mapping(fs_add(need, FS_LINE));
    else if (!mapping || need > mapping->bytes - mapping->used)
        mapping = current = new_mapping(SHARED_MAPPING_BYTES);
    if (mapping) {
        data = (char *)mapping + mapping->used + FS_LINE;
        mapping->used += need;
        mapping->blocks++;
    }
    fs_unlock();
    return (struct fs_memory){data, mapping, mapping ? bytes : 0};
}

struct fs_memory fs_reserve(size_t bytes, const char *what) {
    struct fs_memory memory = {0};
    if (bytes < (size_t)1 << 46) {
        if (bytes >= MAPPED_FROM) {
            memory = carve(bytes);
        } else if ((memory.owner = calloc(1, bytes + 2 * FS_LINE))) {
            size_t before = 2 * FS_LINE - (uintptr_t)memory.owner % FS_LINE;
            memory.data = (char *)memory.owner + before;
            ASAN_POISON_MEMORY_REGION((char *)memory.data + bytes, 2 * FS_LINE - before);
        }
    }
    if (!memory.data)
        fs_set_error("not enough memory: the system refused %zu bytes for %s", bytes, what);
    return memory;
}

void fs_release(struct fs_memory memory) {
    if (!memory.mapped) {
        free(memory.owner);
        return;
    }
    struct mapping *mapping = memory.owner;
    fs_discard(memory.data, memory.mapped);
    fs_lock();
    bool last = --mapping->blocks == 0;
    if (last && mapping == current)
        current = NULL;
    /* Otherwise a few long-lived blocks among many short-lived ones would keep whole mappings resident. */
    mapping->released += memory.mapped;
    if (!last && mapping->released > mapping->bytes / 8)
        fs_forgo_huge_pages(mapping, mapping->bytes);
    fs_unlock();
    if (last)
        fs_unmap(mapping, mapping->bytes);
}

void *fs_allocate(size_t bytes, const char *what) {
    struct fs_memory memory = fs_reserve(bytes, what);
    if (memory.data)
        ((struct fs_memory *)memory.data)[-1] = memory;
    return memory.data;
}

void fs_free(void *data) {
    if (data)
        fs_release(((struct fs_memory *)data)[-1]);
}
