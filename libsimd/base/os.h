/* All that the runtime needs from the operating system. */
#ifndef FS_BASE_OS_H
#define FS_BASE_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The value, or "" if it is unset. Valid until the next call; call it with the lock held. */
const char *fs_getenv(const char *name);

/* Nanoseconds on a monotonic clock. */
uint64_t fs_now(void);

/* The library has one lock, for everything off the hot path, so that the fork handlers have only one lock to
 * take. It is not recursive. */
void fs_lock(void);
void fs_unlock(void);
/* With the lock held: releases it until fs_wake_all, or a spurious wake-up. */
void fs_sleep(void);
void fs_wake_all(void);
/* `forget_threads` will run in the child of every fork. Call once. */
void fs_on_fork(void (*forget_threads)(void));

/* Starts a detached thread that takes no signals. */
bool fs_thread_start(void *(*main)(void *), void *argument);
void fs_yield(void);

enum { FS_HUGE_PAGE = 2 << 20 };

/* Zeroed memory, committed as it is touched, in huge pages where the OS has them. `bytes` is a
 * multiple of FS_HUGE_PAGE. NULL on failure. */
void *fs_map(size_t bytes);
void fs_unmap(void *data, size_t bytes);
/* Gives the whole pages within a mapped range back. Their content is then undefined. */
void fs_discard(void *data, size_t bytes);
/* Keeps the OS from joining a mapping's pages into huge ones, which would fill its holes again. */
void fs_forgo_huge_pages(void *data, size_t bytes);

static inline void fs_pause(void) {
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

#endif
