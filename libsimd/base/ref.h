/* A reference count. It is the first member of the object that it counts, so that code which does not know
 * the object's type can keep it alive. */
#ifndef FS_BASE_REF_H
#define FS_BASE_REF_H

#include <stdatomic.h>
#include <stddef.h>

struct fs_ref {
    _Atomic size_t count;
    void (*destroy)(void *object);
};

/* Both accept NULL. */
static inline void fs_ref_retain(struct fs_ref *ref) {
    if (ref)
        ref->count++;
}

static inline void fs_ref_release(struct fs_ref *ref) {
    if (ref && atomic_fetch_sub(&ref->count, 1) == 1)
        ref->destroy(ref);
}

#endif
