/* What the reports of runs, exact products and audio streams share. */
#ifndef FS_RUNTIME_REPORT_H
#define FS_RUNTIME_REPORT_H

#include "runtime/run.h"

void fs_open_report(struct fs_json *json, int threads);
void fs_write_counters(struct fs_json *json, bool timed, const struct fs_kernel *kernel,
                       enum fs_shape_class shape, const struct fs_counters *counters);
fatsimd_status fs_close_report(struct fs_json *json, size_t *length);

#endif
