/* A work-stealing pool. A job's items are divided into one contiguous range for each thread, so that a thread
 * reads a long run of weights, and claims items on a cache line of its own. A thread takes pieces from the
 * front of its range, and then from the back of the others', so a slow, sleeping or missing thread delays the
 * job by one piece at most.
 *
 * A claim is one compare-and-swap of a word that holds everything that the claim depends on. A worker reads
 * the job only between a claim and adding to `done`, and the job cannot end before it has done so. */
#include "runtime/pool.h"

#include "base/float_mode.h"
#include "base/os.h"
#include "runtime/registry.h"

enum {
    SLOTS = 8,           /* jobs at once; a further caller works alone */
    MAX_RANGES = 256,    /* threads beyond these only steal */
    MAX_GRAINS = 16,     /* in one claim */
    FALSE_SHARING = 128, /* x86 fetches cache lines in pairs, and Apple's are this long */
    SPIN_NS = 50000,     /* spinning without yielding: longer than the serial steps between two jobs */
    YIELD_NS = 1000000   /* then yielding, before sleep: longer than the caller's work between two tokens */
};

struct slot {
    _Alignas(FALSE_SHARING) atomic_bool taken;
    _Alignas(FALSE_SHARING) struct fs_job job;
    _Atomic size_t grain; /* these two are read before a claim, when they may be another job's */
    _Atomic int range_count;
    _Alignas(FALSE_SHARING) _Atomic size_t done;
    struct {
        _Alignas(FALSE_SHARING) _Atomic uint64_t word; /* the job's threads : 12, low : 26, high : 26 */
    } ranges[MAX_RANGES];
};

static struct {
    struct slot slots[SLOTS];
    _Alignas(FALSE_SHARING) _Atomic unsigned epoch; /* counts the jobs */
    _Atomic int slots_used;
    _Atomic int width; /* the latest job's threads */
    _Alignas(FALSE_SHARING) _Atomic int workers;
    _Atomic int first_sleeper; /* 0 if none sleeps; a job with fewer threads wakes nobody */
} pool;

static uint64_t range_word(int threads, size_t low, size_t high) {
    return (uint64_t)threads << 52 | (uint64_t)low << 26 | high;
}

static int threads_of(uint64_t word) { return (int)(word >> 52); }

/* The items of one claim: a quarter of each other thread's share of what is left, so that a thread that is
 * four times slower than the others does not finish last. */
static size_t piece_of(size_t left, size_t grain, int threads) {
    if (left < 2 * grain)
        return left > grain ? grain : (left + 1) / 2;
    return fs_min(fs_max(left / (4 * (size_t)(threads - 1) * grain), 1), MAX_GRAINS) * grain;
}

/* Takes and does pieces of one range until it is empty. Returns how many items that was. */
static size_t drain(struct slot *slot, int range, int thread) {
    _Atomic uint64_t *at = &slot->ranges[range].word;
    size_t done = 0;
    /* Acquiring the word makes `grain` that job's or a later one's, never the initial 0. */
    for (uint64_t word = atomic_load_explicit(at, memory_order_acquire);;) {
        int threads = threads_of(word);
        size_t low = word >> 26 & FS_POOL_MAX_ITEMS, high = word & FS_POOL_MAX_ITEMS;
        if (low == high || thread >= threads)
            return done;
        size_t piece =
            piece_of(high - low, atomic_load_explicit(&slot->grain, memory_order_relaxed), threads);
        bool own = range == thread;
        uint64_t rest = own ? range_word(threads, low + piece, high) : range_word(threads, low, high - piece);
        if (atomic_compare_exchange_weak_explicit(at, &word, rest, memory_order_acquire,
                                                  memory_order_acquire)) {
            size_t first = slot->job.first + (own ? low : high - piece);
            slot->job.function(slot->job.context, first, first + piece, thread);
            done += piece;
            word = rest;
        }
    }
}

static size_t work(struct slot *slot, int thread) {
    int ranges = atomic_load_explicit(&slot->range_count, memory_order_relaxed);
    size_t done = 0;
    for (int i = 0; i < ranges; i++)
        done += drain(slot, (thread + i) % ranges, thread);
    return done;
}

/* One turn of a wait that began at `*since`, 0 at first. Returns false when it is time to sleep.
 * With more threads than CPUs, spinning would take time from the very thread that is waited for. */
static bool back_off(uint64_t *since) {
    bool oversubscribed =
        atomic_load_explicit(&pool.width, memory_order_relaxed) > fs_registry.cpu.allowed_cpus;
    uint64_t now = fs_now();
    if (!*since)
        *since = now;
    if (oversubscribed || now - *since > SPIN_NS)
        fs_yield();
    else
        fs_pause();
    return now - *since < (oversubscribed ? SPIN_NS : YIELD_NS);
}

/* Whether a job wants this thread. The latest job may be another caller's, with few threads, so earlier jobs
 * that are still running count too. */
static bool is_wanted(int thread) {
    for (int i = 0; i < atomic_load(&pool.slots_used); i++)
        if (atomic_load(&pool.slots[i].taken) &&
            thread < threads_of(atomic_load(&pool.slots[i].ranges[0].word)))
            return true;
    return thread < atomic_load(&pool.width);
}

/* Sleeps until there is a job after `seen` with enough threads to include this one. */
static void sleep_until_needed(unsigned seen, int thread) {
    fs_lock();
    for (;;) {
        int sleeper = atomic_load(&pool.first_sleeper);
        if (!sleeper || thread < sleeper)
            atomic_store(&pool.first_sleeper, thread);
        if (atomic_load(&pool.epoch) != seen && is_wanted(thread))
            break;
        fs_sleep();
    }
    fs_unlock();
}

static void *worker_main(void *argument) {
    const int thread = (int)(intptr_t)argument;
    fs_float_mode_set(FS_STANDARD_FLOAT_MODE);
    for (uint64_t since = 0;;) {
        unsigned seen = atomic_load(&pool.epoch);
        for (int i = 0; i < atomic_load_explicit(&pool.slots_used, memory_order_relaxed); i++) {
            size_t done = work(&pool.slots[i], thread);
            if (done)
                atomic_fetch_add_explicit(&pool.slots[i].done, done, memory_order_release);
        }
        if (thread < atomic_load_explicit(&pool.width, memory_order_relaxed))
            since = 0;
        do {
            if (!back_off(&since))
                sleep_until_needed(seen, thread);
        } while (atomic_load_explicit(&pool.epoch, memory_order_relaxed) == seen);
    }
    return NULL;
}

void fs_pool_grow(int threads) {
    if (atomic_load_explicit(&pool.workers, memory_order_relaxed) >= threads - 1)
        return;
    fs_lock();
    while (pool.workers < threads - 1 && fs_thread_start(worker_main, (void *)(intptr_t)(pool.workers + 1)))
        pool.workers++;
    fs_unlock();
}

void fs_pool_forget_threads(void) {
    memset(pool.slots, 0, (size_t)pool.slots_used * sizeof *pool.slots);
    pool.workers = pool.first_sleeper = 0;
}

static struct slot *take_slot(void) {
    for (int i = 0; i < SLOTS; i++)
        if (!atomic_exchange_explicit(&pool.slots[i].taken, true, memory_order_acquire)) {
            int used = atomic_load_explicit(&pool.slots_used, memory_order_relaxed);
            while (used <= i && !atomic_compare_exchange_weak(&pool.slots_used, &used, i + 1))
                ;
            return &pool.slots[i];
        }
    return NULL;
}

static void publish(struct slot *slot, const struct fs_job *job) {
    const size_t items = job->last - job->first, ranges = fs_min((size_t)job->threads, MAX_RANGES);
    slot->job = *job;
    atomic_store_explicit(&slot->grain, job->grain, memory_order_relaxed);
    atomic_store_explicit(&slot->range_count, (int)ranges, memory_order_relaxed);
    atomic_store_explicit(&slot->done, 0, memory_order_relaxed);
    for (size_t i = 0; i < ranges; i++)
        atomic_store_explicit(&slot->ranges[i].word,
                              range_word(job->threads, (items * i + ranges - 1) / ranges,
                                         (items * (i + 1) + ranges - 1) / ranges),
                              memory_order_release);
    atomic_store_explicit(&pool.width, job->threads, memory_order_relaxed);
    atomic_fetch_add(&pool.epoch, 1);
    int sleeper = atomic_load(&pool.first_sleeper);
    if (sleeper && sleeper < job->threads) {
        fs_lock();
        atomic_store(&pool.first_sleeper, 0);
        fs_wake_all();
        fs_unlock();
    }
}

void fs_pool_run(const struct fs_job *job) {
    const size_t items = job->last - job->first;
    struct slot *slot = job->threads > 1 && items > 1 ? take_slot() : NULL;
    if (!slot) {
        job->function(job->context, job->first, job->last, 0);
        return;
    }
    publish(slot, job);
    const size_t theirs = items - work(slot, 0);
    for (uint64_t since = 0; atomic_load_explicit(&slot->done, memory_order_acquire) != theirs;)
        back_off(&since);
    atomic_store_explicit(&slot->taken, false, memory_order_release);
}
