/* The vector form of lu_update, in register tiles. The build makes the tables fs_lu_sse41, fs_lu_avx2,
 * fs_lu_avx512 and fs_lu_neon from it. */
#include "kernels/exact/doubles.h"
#include "kernels/exact/lu/lu.h"

enum { TILE_VECTORS = 2, TILE_ROWS = TILE_VECTORS * DOUBLES, TILE_COLUMNS = 4 };

/* `strip` is the panel's rows from `row` on. */
INLINE void update_tile(const struct fs_lu_panel *panel, const vd *strip, fs_f64 *columns, size_t row) {
    const size_t n = panel->order;
    vd tile[TILE_COLUMNS][TILE_VECTORS];
    UNROLLED (j, TILE_COLUMNS)
        UNROLLED (v, TILE_VECTORS)
            tile[j][v] = vd_load(columns + (size_t)j * n + row + v * DOUBLES);
    for (size_t k = 0; k < FS_LU_PANEL; k++)
        UNROLLED (j, TILE_COLUMNS)
            UNROLLED (v, TILE_VECTORS)
                tile[j][v] -= strip[k * TILE_VECTORS + (size_t)v] * columns[(size_t)j * n + panel->first + k];
    UNROLLED (j, TILE_COLUMNS)
        UNROLLED (v, TILE_VECTORS)
            vd_store(columns + (size_t)j * n + row + v * DOUBLES, tile[j][v]);
}

/* The tiles are aligned to the last row, so the leftover rows are those just below the panel's own. */
KERNEL void apply_in_tiles(const struct fs_lu_panel *panel, fs_f64 *columns, size_t count) {
    const size_t n = panel->order, tiled = count / TILE_COLUMNS * TILE_COLUMNS;
    const size_t first_row = panel->end + (n - panel->end) % TILE_ROWS;
    for (size_t j = 0; j < count; j++)
        fs_lu_apply(panel, columns + j * n, j < tiled ? first_row : n);
    for (size_t row = first_row; row < n; row += TILE_ROWS) {
        vd strip[FS_LU_PANEL * TILE_VECTORS];
        for (size_t k = 0; k < FS_LU_PANEL; k++)
            UNROLLED (v, TILE_VECTORS)
                strip[k * TILE_VECTORS + (size_t)v] =
                    vd_load(panel->factors + (panel->first + k) * n + row + v * DOUBLES);
        for (size_t j = 0; j < tiled; j += TILE_COLUMNS)
            update_tile(panel, strip, columns + j * n, row);
    }
}

KERNEL void update(FS_KERNEL_PARAMETERS) { fs_lu_update(args, first, last, apply_in_tiles); }

#define LU_KERNELS {"lu_update", update},
