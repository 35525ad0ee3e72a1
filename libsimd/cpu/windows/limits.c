#include "cpu/windows/limits.h"

/* JOB_OBJECT_CPU_RATE_CONTROL_* */
enum { RATE_ENABLE = 0x1, RATE_HARD_CAP = 0x4, RATE_MIN_MAX = 0x10 };

/* A rate is in cycles per 10,000 of the whole machine. */
#define FULL_RATE 10000

/* Since Windows 11 a process spans all groups by default, while its mask still describes only the primary
 * one. So a full mask says nothing, and a narrowed one means the process was confined to that group. */
static void apply_affinity(struct fs_topology *topology, const struct fs_windows_limits *limits) {
    bool narrowed = limits->process_mask && limits->process_mask != limits->system_mask;
    bool job = fs_cpu_set_count(&limits->job_affinity) > 0;
    for (int group = 0; group < FS_MAX_CPUS / 64; group++) {
        uint64_t mask = limits->groups >> group & 1 ? topology->online.words[group] : 0;
        if (narrowed)
            mask = group == limits->primary_group ? limits->process_mask : 0;
        topology->affinity.words[group] = job ? mask & limits->job_affinity.words[group] : mask;
    }
    if (!fs_cpu_set_count(&topology->affinity))
        topology->affinity_source = "Windows reported no affinity";
    else if (job)
        topology->affinity_source = "the process's affinity and JobObjectGroupInformationEx";
    else
        topology->affinity_source = narrowed ? "GetProcessAffinityMask" : "GetProcessGroupAffinity";
}

/* 0 unless the rate is a ceiling: a weight or a soft rate leaves idle CPUs available. */
static uint32_t rate_ceiling(const struct fs_windows_limits *limits) {
    if (!(limits->rate_flags & RATE_ENABLE))
        return 0;
    if (limits->rate_flags & RATE_MIN_MAX)
        return limits->rate >> 16; /* MaxRate, which mingw's header leaves out of the union */
    return limits->rate_flags & RATE_HARD_CAP ? limits->rate : 0;
}

void fs_windows_apply_limits(struct fs_topology *topology, const struct fs_windows_limits *limits) {
    apply_affinity(topology, limits);

    /* A rate is rounded down: two CPUs of six are 3333. Using the top of that rounding step makes them count
     * as two. */
    int64_t ceiling = rate_ceiling(limits), cpus = fs_cpu_set_count(&topology->online);
    if (ceiling && cpus)
        topology->quota =
            (struct fs_quota){(ceiling + 1) * cpus - 1, FULL_RATE, "JobObjectCpuRateControlInformation"};
    else
        topology->quota = (struct fs_quota){.source = "no job caps this process's CPU rate"};
}
