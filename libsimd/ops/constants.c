#include "ops/constants.h"

#include "kernels/llm/attention/attention.h"
#include "ops/op.h"
#include "runtime/report.h"
#include "state/kv_cache.h"

#include <stdio.h>

fatsimd_status fatsimd_constants(char *text, size_t capacity, size_t *length) {
    struct fs_json json = fs_json_start(text, capacity);
    fs_json_open(&json, NULL, '{');
    fs_json_int(&json, "max_threads", FS_MAX_THREADS);
    fs_json_int(&json, "max_dimension", FS_MAX_DIMENSION);
    fs_json_int(&json, "max_head_size", FS_MAX_HEAD_SIZE);
    fs_json_int(&json, "cache_line", FS_LINE);
    fs_json_int(&json, "panel_pair_rows", FS_PANEL_PAIR);
    fs_json_int(&json, "page_positions", FS_PAGE);
    fs_json_int(&json, "sampling_bytes", sizeof(fatsimd_sampling));
    fs_json_strings(&json, "kv_formats", fs_kv_formats, FS_COUNT(fs_kv_formats));
    fs_json_open(&json, "by_request", '{');
    for (enum fs_isa isa = 0; isa < FS_ISA_COUNT; isa++)
        if (fs_is_by_request(isa))
            fs_json_int(&json, fs_isa_name(isa), (int64_t)fs_min_rows(isa));
    fs_json_close(&json, '}');
    fs_json_open(&json, "helpers", '{');
    FS_FOR_EACH_OP (descriptor)
        if (descriptor->helper)
            fs_json_string(&json, descriptor->name, descriptor->helper);
    for (const struct fs_format *f = fs_formats; f < fs_formats + FS_FORMAT_COUNT; f++)
        if (!fs_is_float(f)) {
            char name[FS_NAME_BYTES];
            snprintf(name, sizeof name, "matmul.%s", f->name);
            fs_json_string(&json, name, fs_activation_kernel(f));
        }
    fs_json_close(&json, '}');
    fs_json_open(&json, "inputs", '{');
    FS_FOR_EACH_OP (descriptor)
        if (descriptor->lower)
            fs_json_int(&json, descriptor->name, descriptor->inputs);
    fs_json_close(&json, '}');
    return fs_close_report(&json, length);
}
