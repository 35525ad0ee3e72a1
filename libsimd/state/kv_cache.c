#include "state/kv_cache.h"

#include "base/memory.h"
#include "base/os.h"
#include "base/status.h"
#include "kernels/llm/attention/attention.h"

/* It lies in the cache line before a page's data. */
struct page_header {
    _Atomic size_t sequences;
    uint8_t *next_free;
};

static struct page_header *header_of(uint8_t *page) { return (struct page_header *)(void *)(page - FS_LINE); }

static uint8_t **pages_of(const fatsimd_cache *cache, size_t sequence) {
    return cache->table + sequence * cache->pages_per_sequence;
}

static uint8_t *take_page(fatsimd_cache *cache) {
    fs_lock();
    uint8_t *page = cache->free_list;
    if (page)
        cache->free_list = header_of(page)->next_free;
    fs_unlock();
    if (!page) {
        const size_t limit = cache->max_bytes, bytes = fs_mul(++cache->page_count, cache->page_bytes);
        if (limit && bytes > limit)
            fs_set_error("the KV cache is at its limit of %zu bytes", limit);
        else
            page = fs_allocate(fs_add(cache->page_bytes, FS_LINE), "a page of the KV cache");
        if (!page) {
            cache->page_count--;
            return NULL;
        }
        page += FS_LINE;
    }
    header_of(page)->sequences = 1;
    return page;
}

/* Releases a sequence's pages from `first` on. */
static void release_pages(fatsimd_cache *cache, size_t sequence, size_t first) {
    uint8_t **pages = pages_of(cache, sequence);
    fs_lock();
    for (size_t i = first; i < cache->pages_per_sequence && pages[i]; pages[i++] = NULL)
        if (--header_of(pages[i])->sequences == 0) {
            header_of(pages[i])->next_free = cache->free_list;
            cache->free_list = pages[i];
        }
    fs_unlock();
}

static void free_unused_pages(fatsimd_cache *cache) {
    fs_lock();
    uint8_t *page = cache->free_list;
    cache->free_list = NULL;
    fs_unlock();
    for (uint8_t *next; page; page = next, cache->page_count--) {
        next = header_of(page)->next_free;
        fs_free(header_of(page));
    }
}

bool fs_cache_is_shared(const fatsimd_cache *cache, size_t sequence, size_t position) {
    return header_of(pages_of(cache, sequence)[position / FS_PAGE])->sequences > 1;
}

fatsimd_status fs_check_cache_layer(const char *format, size_t kv_heads, size_t head_size,
                                    enum fs_format_id *id) {
    bool known = false;
    for (size_t i = 0; format && i < FS_COUNT(fs_kv_formats); i++)
        known |= !strcmp(format, fs_kv_formats[i]);
    FS_REQUIRE(known, "a KV cache is f16, q8_0 or f32, not %.64s", format ? format : "NULL");
    FS_REQUIRE(kv_heads >= 1 && kv_heads <= FS_MAX_HEAD_SIZE && head_size >= 1 &&
                   head_size <= FS_MAX_HEAD_SIZE,
               "a layer has %zu KV heads of size %zu; both must be from 1 to %d", kv_heads, head_size,
               FS_MAX_HEAD_SIZE);
    FS_TRY(fs_find_format(format, id));
    FS_REQUIRE(head_size % fs_formats[*id].block == 0,
               "a q8_0 KV cache needs a head size that is a multiple of 32, not %zu", head_size);
    return FATSIMD_OK;
}

static fatsimd_status lay_out(fatsimd_cache *cache, const fatsimd_cache_shape *shape) {
    cache->pages_per_sequence = fs_ceil_div(shape->context, FS_PAGE);
    size_t entries = shape->sequences * cache->pages_per_sequence;
    if (!(cache->layers = fs_allocate(shape->layers * sizeof *cache->layers, "a KV cache")) ||
        !(cache->lengths = fs_allocate(shape->sequences * sizeof *cache->lengths, "a KV cache")) ||
        !(cache->table = fs_allocate(entries * sizeof *cache->table, "a KV cache's page table")))
        return FATSIMD_NO_MEMORY;
    for (size_t i = 0; i < shape->layers; i++) {
        FS_TRY(fs_check_cache_layer(shape->format, shape->kv_heads[i], shape->head_size[i], &cache->format));
        cache->layers[i] =
            (struct fs_cache_layer){shape->kv_heads[i], shape->head_size[i], cache->page_bytes};
        cache->page_bytes = fs_add(
            cache->page_bytes, shape->kv_heads[i] * fs_head_page_bytes(cache->format, shape->head_size[i]));
    }
    cache->layer_count = shape->layers;
    cache->sequences = shape->sequences;
    cache->context = shape->context;
    return FATSIMD_OK;
}

static bool is_dimension(size_t size) { return size >= 1 && size <= FS_MAX_DIMENSION; }

static void free_cache(void *object) {
    fatsimd_cache *cache = object;
    for (size_t sequence = 0; sequence < cache->sequences; sequence++)
        release_pages(cache, sequence, 0);
    free_unused_pages(cache);
    fs_free(cache->layers);
    fs_free(cache->lengths);
    fs_free(cache->table);
    fs_free(cache);
}

fatsimd_status fatsimd_cache_create(const fatsimd_cache_shape *shape, fatsimd_cache **cache) {
    FS_REQUIRE(cache, "fatsimd_cache_create: the result pointer is NULL");
    *cache = NULL;
    FS_TRY(fs_start());
    FS_TRY(fs_check_struct(shape, sizeof *shape, "the KV cache's shape"));
    FS_REQUIRE(shape->kv_heads && shape->head_size, "the KV cache's shape needs kv_heads and head_size");
    FS_REQUIRE(is_dimension(shape->sequences) && is_dimension(shape->context) && is_dimension(shape->layers),
               "a KV cache of %zu sequences, %zu positions and %zu layers: each must be from 1 to %zu",
               shape->sequences, shape->context, shape->layers, FS_MAX_DIMENSION);
    fatsimd_cache *made = fs_allocate(sizeof *made, "a KV cache");
    if (!made)
        return FATSIMD_NO_MEMORY;
    made->ref = (struct fs_ref){1, free_cache};
    fatsimd_status status = lay_out(made, shape);
    if (status)
        fatsimd_cache_destroy(made);
    else
        *cache = made;
    return status;
}

static fatsimd_status check_sequence(const fatsimd_cache *cache, size_t sequence) {
    FS_REQUIRE(cache, "the KV cache is NULL");
    FS_REQUIRE(sequence < cache->sequences, "there is no sequence %zu in a KV cache of %zu", sequence,
               cache->sequences);
    return FATSIMD_OK;
}

static fatsimd_status extend(fatsimd_cache *cache, size_t sequence, size_t length) {
    uint8_t **pages = pages_of(cache, sequence);
    size_t before = cache->lengths[sequence], held = fs_ceil_div(before, FS_PAGE);
    if (before % FS_PAGE && fs_cache_is_shared(cache, sequence, before)) {
        uint8_t *copy = take_page(cache);
        if (!copy)
            return FATSIMD_NO_MEMORY;
        memcpy(copy, pages[held - 1], cache->page_bytes);
        release_pages(cache, sequence, held - 1);
        pages[held - 1] = copy;
    }
    for (size_t i = held; i * FS_PAGE < length; i++)
        if (!(pages[i] = take_page(cache))) {
            release_pages(cache, sequence, held);
            free_unused_pages(cache); /* or a refused request would keep all the memory there is */
            return FATSIMD_NO_MEMORY;
        }
    return FATSIMD_OK;
}

fatsimd_status fatsimd_cache_resize(fatsimd_cache *cache, size_t sequence, size_t length) {
    FS_TRY(check_sequence(cache, sequence));
    FS_REQUIRE(length <= cache->context, "%zu positions do not fit the context of %zu", length,
               cache->context);
    if (length > cache->lengths[sequence])
        FS_TRY(extend(cache, sequence, length));
    else
        release_pages(cache, sequence, fs_ceil_div(length, FS_PAGE));
    cache->lengths[sequence] = length;
    return FATSIMD_OK;
}

fatsimd_status fatsimd_cache_fork(fatsimd_cache *cache, size_t source, size_t target) {
    FS_TRY(check_sequence(cache, source));
    FS_TRY(check_sequence(cache, target));
    if (source == target)
        return FATSIMD_OK;
    release_pages(cache, target, 0);
    for (size_t i = 0; i * FS_PAGE < cache->lengths[source]; i++)
        header_of(pages_of(cache, target)[i] = pages_of(cache, source)[i])->sequences++;
    cache->lengths[target] = cache->lengths[source];
    return FATSIMD_OK;
}

void fatsimd_cache_limit(fatsimd_cache *cache, size_t bytes) {
    if (cache)
        cache->max_bytes = bytes;
}

size_t fatsimd_cache_bytes(const fatsimd_cache *cache) {
    return cache ? cache->page_count * cache->page_bytes : 0;
}

void fatsimd_cache_destroy(fatsimd_cache *cache) { fs_ref_release((struct fs_ref *)cache); }
