/* The cases of the operations on float64. Their results are compared as bytes, since they have one NaN. */
#ifndef FS_VERIFY_EXACT_H
#define FS_VERIFY_EXACT_H

#include "verify/case.h"

/* One row of float64 values in the case's mood: ordinary ones, ties and cancellation, or the whole range. */
fs_draw_row fs_draw_doubles;

void fs_reduction_recipe(struct fs_case *c);
void fs_gemv_recipe(struct fs_case *c);
void fs_stencil_recipe(struct fs_case *c);
void fs_convolve_recipe(struct fs_case *c);
void fs_spmm_recipe(struct fs_case *c);
void fs_fft_recipe(struct fs_case *c);
void fs_lu_recipe(struct fs_case *c);

#endif
