#include "runtime/slices.h"

#include "base/float_mode.h"
#include "base/os.h"
#include "base/status.h"

void fs_call_kernel(void *context, size_t first, size_t last, int thread) {
    const struct fs_kernel_call *call = context;
    call->function(call->args, first, last, fs_row(call->scratch, (size_t)thread));
}

/* Not inlined, so that the compiler cannot move its arithmetic across the change of floating-point mode. */
static __attribute__((noinline)) fatsimd_status run_until(struct fs_progress *progress,
                                                          fatsimd_status (*next_slice)(void *), void *context,
                                                          double seconds, const char *what) {
    const uint64_t deadline = seconds > 0 && seconds < 1e9 ? fs_now() + (uint64_t)(seconds * 1e9) : 0;
    for (bool progressed = false;; progressed = true) {
        /* Also after the last slice, or a cancel during that one would hit an unrelated execution. */
        if (atomic_load_explicit(&progress->cancelled, memory_order_relaxed)) {
            atomic_store(&progress->cancelled, false);
            return FS_FAIL(FATSIMD_CANCELLED, "the %s was cancelled", what);
        }
        if (progress->finished)
            return FATSIMD_OK;
        if (progressed && deadline && fs_now() >= deadline)
            return FS_FAIL(FATSIMD_DEADLINE, "the %s reached its deadline", what);
        FS_TRY(next_slice(context));
    }
}

fatsimd_status fs_run_slices(struct fs_progress *progress, fatsimd_status (*next_slice)(void *context),
                             void *context, double seconds, const char *what) {
    const fs_float_mode caller = fs_float_mode_enter();
    const fatsimd_status status = run_until(progress, next_slice, context, seconds, what);
    fs_float_mode_set(caller);
    progress->paused = status == FATSIMD_DEADLINE;
    return status;
}
