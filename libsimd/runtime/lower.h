/* What the files that lower operations share. */
#ifndef FS_RUNTIME_LOWER_H
#define FS_RUNTIME_LOWER_H

#include "base/status.h"
#include "kernels/exact/sums/accumulator.h"
#include "runtime/plan.h"

#define FS_UNUSED SIZE_MAX

/* Checks an operation and appends its steps. `step` has its kernel, threads and requests. */
typedef fatsimd_status fs_lowering(fatsimd_plan *plan, const fatsimd_op *op, struct fs_step *step);

/* Checks and connects the operands, given the bytes that the operation takes of each one's rows, or
 * FS_UNUSED. */
fatsimd_status fs_connect(const fatsimd_plan *plan, const fatsimd_op *op, size_t out,
                          const size_t in[FS_INPUTS], struct fs_step *step);

/* Gives the step a copy of its family's struct, as `args.more`. */
fatsimd_status fs_attach(fatsimd_plan *plan, const void *more, size_t bytes, struct fs_step *step);

fatsimd_status fs_find_rounding(const char *name, enum fs_rounding *rounding);

/* lower_exact.c */
fs_lowering fs_lower_reduction, fs_lower_gemv, fs_lower_stencil, fs_lower_convolve, fs_lower_spmm,
    fs_lower_fft, fs_lower_lu_factor, fs_lower_lu_solve;

#endif
