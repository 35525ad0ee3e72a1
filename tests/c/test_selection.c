/* Counters and reasons, under a plan's requests and fatsimd_switch. */
#include "runtime/registry.h"
#include "selection.h"

static void test_counters(void) {
    fatsimd_run *run = adding("scalar", "scalar");
    CHECK(strstr(report_of(run), "'kernels':[]"));
    const size_t batches[] = {1, 2, 0, 1, 1, 2};
    for (size_t i = 0; i < COUNT(batches); i++)
        OK(fatsimd_run_execute(run, batches[i], 0));
    CHECK(reports(run, "vector", "scalar", "scalar", "requested", 3));
    CHECK(reports(run, "tile", "scalar", "scalar", "requested", 2));
    CHECK(!strstr(report_of(run), "nanoseconds"));
    fatsimd_run_reset(run, 1);
    OK(fatsimd_run_execute(run, 1, 0));
    CHECK(calls_of(run, "add") == 1 && strstr(report_of(run), "nanoseconds"));

    char cut[12] = "...........";
    size_t length;
    OK(fatsimd_run_report(run, cut, 8, &length));
    CHECK(length == strlen(report_of(run)) && strlen(cut) == 7 && cut[8] == '.');
    fatsimd_run_destroy(run);
}

static void test_requests(void) {
    fatsimd_run *run = adding("scalar", NARROW);
    OK(fatsimd_run_execute(run, 1, 0));
    OK(fatsimd_run_execute(run, 2, 0));
    CHECK(reports(run, "vector", "scalar", "scalar", "requested", 1));
    CHECK(reports(run, "tile", NARROW, NARROW, "requested", 1));
    CHECK(strstr(report_of(run), "'" NARROW "':'narrower_requested'"));
    fatsimd_run_destroy(run);

    run = adding(FOREIGN, NULL);
    OK(fatsimd_run_execute(run, 1, 0));
    CHECK(strstr(report_of(run), "'reason':'other_architecture'") && !strstr(report_of(run), "add.scalar"));
    fatsimd_run_destroy(run);

    run = adding(NULL, NULL);
    OK(fatsimd_run_execute(run, 1, 0));
    CHECK(strstr(report_of(run), "'reason':'widest_usable'") && !strstr(report_of(run), "add.scalar"));
    fatsimd_run_destroy(run);
}

static void test_switches(void) {
    fatsimd_run *run = adding(NARROW, NULL);
    const char *const names[] = {NARROW, "add." NARROW}, *isa;
    for (size_t i = 0; i < COUNT(names); i++) {
        OK(fatsimd_switch(names[i], 0));
        CHECK(chooses(run, NARROW, "scalar", "switched_off"));
        OK(fatsimd_isa(&isa));
        CHECK((strcmp(isa, "scalar") == 0) == (i == 0));
        OK(fatsimd_switch(names[i], 1));
        OK(fatsimd_run_execute(run, 1, 0));
        CHECK(reports(run, "vector", NARROW, NARROW, "requested", 1));
        CHECK(reports(run, "vector", NARROW, "scalar", "switched_off", 1));
    }
    OK(fatsimd_switch("rmsnorm." NARROW, 0));
    CHECK(chooses(run, NARROW, NARROW, "requested"));
    OK(fatsimd_switch("rmsnorm." NARROW, 1));
#ifdef __x86_64__
    fatsimd_run *wider = adding("avx2", NULL);
    OK(fatsimd_switch("sse41", 0));
    CHECK(!info_has("add.avx2") || chooses(wider, "avx2", "scalar", "needs_disabled_isa"));
    OK(fatsimd_switch("sse41", 1));
    fatsimd_run_destroy(wider);
#endif
    REFUSED(fatsimd_switch("scalar", 0), "last resort");
    REFUSED(fatsimd_switch("add.scalar", 0), "last resort");
    REFUSED(fatsimd_switch("mmx", 0), "no instruction set");
    REFUSED(fatsimd_switch("subtract." NARROW, 0), "no kernel");
    REFUSED(fatsimd_switch(NULL, 0), "NULL");
    fatsimd_run_destroy(run);
}

static int spied_calls;

static void spy(FS_KERNEL_PARAMETERS) { spied_calls += args && first < last; }

/* All variants give the same bits, so only a spy in the table shows that the counted kernel is the one
 * that ran. */
static void test_the_counted_kernel_runs(void) {
    fs_kernel_function **scalar = &fs_find_kernel("add", NULL)->variants[FS_ISA_scalar], *real = *scalar;
    *scalar = spy;
    fatsimd_run *run = adding(NARROW, NULL);
    CHECK(chooses(run, NARROW, NARROW, "requested") && spied_calls == 0);
    OK(fatsimd_switch(NARROW, 0));
    CHECK(chooses(run, NARROW, "scalar", "switched_off") && spied_calls == 1);
    OK(fatsimd_switch(NARROW, 1));
    *scalar = real;
    fatsimd_run_destroy(run);
}

int main(void) {
    test_counters();
    if (!has_vector_kernels())
        return SKIPPED;
    test_requests();
    test_switches();
    test_the_counted_kernel_runs();
    return 0;
}
