/* The verifier's cases for the kernels of exact products, which no plan reaches. */
#ifndef FS_VERIFY_PRODUCTS_H
#define FS_VERIFY_PRODUCTS_H

#include "runtime/registry.h"

static inline bool fs_is_of_products(const struct fs_operation *operation) {
    return !strncmp(operation->name, "ozaki_", 6);
}

/* Runs one case, and adds its results to the digest and the kernel's calls to the count. */
fatsimd_status fs_try_product(const struct fs_operation *operation, enum fs_isa isa, uint64_t seed,
                              size_t number, uint64_t *digest, uint64_t *calls);

#endif
