/* The products of a mixture of experts, as one step that runs matmul's kernels. */
#ifndef FS_RUNTIME_EXPERTS_H
#define FS_RUNTIME_EXPERTS_H

#include "kernels/llm/moe/moe.h"
#include "runtime/run.h"

/* The bytes of the step's in[3], and of each thread's scratch. */
size_t fs_experts_workspace(const struct fs_routing *routing, size_t max_rows);
size_t fs_experts_scratch(const struct fs_args *args);

/* Checks the indices, groups the rows by expert, and counts the items. */
fatsimd_status fs_schedule_experts(struct fs_work *work);

void fs_run_experts(fs_kernel_function *matmul, FS_KERNEL_PARAMETERS);

/* Adds how many rows chose each expert, once the step is scheduled. */
void fs_count_picks(const struct fs_args *args, uint64_t *counts);

#endif
