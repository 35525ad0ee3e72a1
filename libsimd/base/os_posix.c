#include "base/os.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#ifdef __APPLE__
/* There CLOCK_MONOTONIC counts whole microseconds, and MADV_DONTNEED keeps the pages' content. */
#define FINE_CLOCK CLOCK_UPTIME_RAW
#define DISCARD MADV_FREE
#else
#define FINE_CLOCK CLOCK_MONOTONIC
#define DISCARD MADV_DONTNEED
#endif

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t wake = PTHREAD_COND_INITIALIZER;
static void (*in_child)(void);

const char *fs_getenv(const char *name) {
    const char *value = getenv(name);
    return value ? value : "";
}

uint64_t fs_now(void) {
    struct timespec now;
    clock_gettime(FINE_CLOCK, &now);
    return (uint64_t)now.tv_sec * 1000000000u + (uint64_t)now.tv_nsec;
}

void fs_lock(void) { pthread_mutex_lock(&lock); }
void fs_unlock(void) { pthread_mutex_unlock(&lock); }
void fs_sleep(void) { pthread_cond_wait(&wake, &lock); }
void fs_wake_all(void) { pthread_cond_broadcast(&wake); }

static void after_fork_in_child(void) {
    /* The condition still lists the parent's sleepers, which would never take their wake-up. */
    wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    in_child();
    fs_unlock();
}

void fs_on_fork(void (*forget_threads)(void)) {
    in_child = forget_threads;
    pthread_atfork(fs_lock, fs_unlock, after_fork_in_child);
}

bool fs_thread_start(void *(*main)(void *), void *argument) {
    pthread_attr_t attributes;
    if (pthread_attr_init(&attributes))
        return false;
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, 1 << 20);
    sigset_t all, before;
    sigfillset(&all);
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    sigdelset(&all, SIGILL);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = pthread_create(&thread, &attributes, main, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return started;
}

void fs_yield(void) { sched_yield(); }

void *fs_map(size_t bytes) {
    if (bytes > SIZE_MAX - FS_HUGE_PAGE)
        return NULL;
    char *start = mmap(NULL, bytes + FS_HUGE_PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (start == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)start % FS_HUGE_PAGE;
    if (before)
        munmap(start, before);
    munmap(start + before + bytes, FS_HUGE_PAGE - before);
#ifdef MADV_HUGEPAGE
    madvise(start + before, bytes, MADV_HUGEPAGE);
#endif
    return start + before;
}

void fs_unmap(void *data, size_t bytes) { munmap(data, bytes); }

void fs_discard(void *data, size_t bytes) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), before = -(uintptr_t)data % page;
    if (bytes >= before + page)
        madvise((char *)data + before, (bytes - before) / page * page, DISCARD);
}

void fs_forgo_huge_pages(void *data, size_t bytes) {
#ifdef MADV_NOHUGEPAGE
    madvise(data, bytes, MADV_NOHUGEPAGE);
#else
    (void)data, (void)bytes;
#endif
}
