/* The KV cache: reference-counted pages, which forks of a sequence share until one of them is extended. */
#ifndef FS_STATE_KV_CACHE_H
#define FS_STATE_KV_CACHE_H

#include "base/ref.h"
#include "runtime/registry.h"

enum { FS_MAX_HEAD_SIZE = 4096 }; /* also the most KV heads */
static const char *const fs_kv_formats[] = {"f16", "q8_0", "f32"};

struct fs_cache_layer {
    size_t kv_heads, head_size, offset;
};

/* A page holds FS_PAGE positions of every layer. */
struct fatsimd_cache {
    struct fs_ref ref;
    _Atomic size_t page_count, max_bytes;
    enum fs_format_id format;
    size_t sequences, context, pages_per_sequence, page_bytes, layer_count;
    struct fs_cache_layer *layers;
    size_t *lengths;
    uint8_t **table;    /* [sequence][page] */
    uint8_t *free_list; /* released pages, linked; under the library's lock */
};

/* Checks a layer's geometry against what the kernels take. */
fatsimd_status fs_check_cache_layer(const char *format, size_t kv_heads, size_t head_size,
                                    enum fs_format_id *id);

/* Whether another sequence also holds the page of this position, which must exist. */
bool fs_cache_is_shared(const fatsimd_cache *cache, size_t sequence, size_t position);

#endif
