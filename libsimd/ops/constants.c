#include "ops/constants.h"

#include "kernels/llm/attention/attention.h"
#include "runtime/cache.h"
#include "runtime/report.h"

#include <stdio.h>

fatsimd_status fatsimd_constants(char *text, size_t capacity, size_t *length) {
    struct fs_json json = fs_json_start(text, capacity);
    fs_json_open(&json, NULL, '{');
    fs_json_int(&json, "max_threads", FS_MAX_THREADS);
    fs_json_int(&json, "max_dimension", FS_MAX_DIMENSION);
    fs_json_int(&json, "max_head_size", 4096);
    fs_json_int(&json, "cache_line", FS_LINE);
    fs_json_int(&json, "panel_pair_rows", FS_PANEL_PAIR);
    fs_json_int(&json, "page_positions", FS_PAGE);
    fs_json_int(&json, "sampling_bytes", sizeof(fatsimd_sampling));
    fs_json_open(&json, "kv_formats", '[');
    fs_json_string(&json, NULL, "f16");
    fs_json_string(&json, NULL, "q8_0");
    fs_json_string(&json, NULL, "f32");
    fs_json_close(&json, ']');
    fs_json_open(&json, "by_request", '{');
    fs_json_int(&json, "amx", (int64_t)fs_least_rows(FS_ISA_amx));
    fs_json_close(&json, '}');
    fs_json_open(&json, "helpers", '{');
    fs_json_string(&json, "attention", "join");
    fs_json_string(&json, "rope_pairs", "angles");
    fs_json_string(&json, "rope_halves", "angles");
    fs_json_string(&json, "lu_factor", "lu_update");
    for (const struct fs_format *f = fs_formats; f < fs_formats + FS_FORMAT_COUNT; f++)
        if (!fs_is_float(f)) {
            char name[FS_NAME_BYTES];
            snprintf(name, sizeof name, "matmul.%s", f->name);
            fs_json_string(&json, name, f->sub ? "quantize.a256" : "quantize.a32");
        }
    fs_json_close(&json, '}');
    return fs_close_report(&json, length);
}
