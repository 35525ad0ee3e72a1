/* The process's one thread pool. */
#ifndef FS_RUNTIME_POOL_H
#define FS_RUNTIME_POOL_H

#include <stddef.h>

enum { FS_POOL_MAX_ITEMS = (1 << 26) - 1 };

/* `thread` is below the job's `threads`, and no two calls that overlap in time have the same. */
typedef void fs_job_function(void *context, size_t first, size_t last, int thread);

struct fs_job {
    fs_job_function *function;
    void *context;
    size_t first, last; /* no more than FS_POOL_MAX_ITEMS */
    size_t grain;       /* items are claimed in multiples of this, until few are left */
    int threads;
};

/* Starts workers until there are `threads` with the caller. Jobs finish even if the OS refuses some. */
void fs_pool_grow(int threads);

/* Does the job on this thread, which is thread 0, together with any workers that are free. */
void fs_pool_run(const struct fs_job *job);

/* For the child of a fork, which has none of the workers. */
void fs_pool_forget_threads(void);

#endif
