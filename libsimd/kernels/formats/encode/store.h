/* A block's fields to the bytes that GGUF stores: the inverse of formats/stored.h. */
#ifndef FS_KERNELS_ENCODE_STORE_H
#define FS_KERNELS_ENCODE_STORE_H

#include "kernels/formats/table.h"

#include <string.h>

FS_INLINE void store_u16(uint8_t *to, uint16_t value) {
    to[0] = (uint8_t)value;
    to[1] = (uint8_t)(value >> 8);
}

/* Packs `bits` bits of each of `count` fields, from bit `shift` up, as stored_fields reads them. */
FS_INLINE void store_fields(uint8_t *restrict to, const uint8_t *restrict from, size_t count, size_t run,
                            size_t bits, int shift) {
    for (size_t first = 0; first < count; first += run * 8 / bits)
        for (size_t i = 0; i < run; i++) {
            unsigned byte = 0;
            for (size_t layer = 0; layer < 8 / bits; layer++)
                byte |= (from[first + layer * run + i] >> shift & ((1u << bits) - 1)) << layer * bits;
            *to++ = (uint8_t)byte;
        }
}

static void store_q4_1(const struct fs_block *from, uint8_t *to) {
    store_u16(to, from->scale);
    store_u16(to + 2, from->minimum);
    store_fields(to + 4, from->codes, 32, 16, 4, 0);
}

static void store_q5_0(const struct fs_block *from, uint8_t *to) {
    store_u16(to, from->scale);
    store_fields(to + 2, from->codes, 32, 1, 1, 4);
    store_fields(to + 6, from->codes, 32, 16, 4, 0);
}

static void store_q5_1(const struct fs_block *from, uint8_t *to) {
    store_u16(to, from->scale);
    store_u16(to + 2, from->minimum);
    store_fields(to + 4, from->codes, 32, 1, 1, 4);
    store_fields(to + 8, from->codes, 32, 16, 4, 0);
}

static void store_iq4_nl(const struct fs_block *from, uint8_t *to) {
    store_u16(to, from->scale);
    store_fields(to + 2, from->codes, 32, 16, 4, 0);
}

static void store_mxfp4(const struct fs_block *from, uint8_t *to) {
    to[0] = (uint8_t)from->scale;
    store_fields(to + 1, from->codes, 32, 16, 4, 0);
}

static void store_q2_k(const struct fs_block *from, uint8_t *to) {
    store_fields(to, from->sub_codes, 32, 16, 4, 0);
    store_fields(to + 16, from->codes, 256, 32, 2, 0);
    store_u16(to + 80, from->scale);
    store_u16(to + 82, from->minimum);
}

static void store_q3_k(const struct fs_block *from, uint8_t *to) {
    store_fields(to, from->codes, 256, 32, 1, 2);
    store_fields(to + 32, from->codes, 256, 32, 2, 0);
    store_fields(to + 96, from->sub_codes, 16, 8, 4, 0);
    store_fields(to + 104, from->sub_codes, 16, 4, 2, 4);
    store_u16(to + 108, from->scale);
}

FS_INLINE void store_k_header(const struct fs_block *from, uint8_t *to) {
    const uint8_t *scales = from->sub_codes, *minimums = from->sub_codes + 8;
    store_u16(to, from->scale);
    store_u16(to + 2, from->minimum);
    for (int i = 0; i < 4; i++) {
        to[4 + i] = (uint8_t)(scales[i] | scales[4 + i] >> 4 << 6);
        to[8 + i] = (uint8_t)(minimums[i] | minimums[4 + i] >> 4 << 6);
        to[12 + i] = (uint8_t)((scales[4 + i] & 15) | minimums[4 + i] << 4);
    }
}

static void store_q4_k(const struct fs_block *from, uint8_t *to) {
    store_k_header(from, to);
    store_fields(to + 16, from->codes, 256, 32, 4, 0);
}

static void store_q5_k(const struct fs_block *from, uint8_t *to) {
    store_k_header(from, to);
    store_fields(to + 16, from->codes, 256, 32, 1, 4);
    store_fields(to + 48, from->codes, 256, 32, 4, 0);
}

static void store_q6_k(const struct fs_block *from, uint8_t *to) {
    store_fields(to, from->codes, 256, 64, 4, 0);
    store_fields(to + 128, from->codes, 256, 32, 2, 4);
    for (int i = 0; i < 16; i++)
        to[192 + i] = from->sub_codes[i] ^ 0x80;
    store_u16(to + 208, from->scale);
}

static void store_iq4_xs(const struct fs_block *from, uint8_t *to) {
    store_u16(to, from->scale);
    store_fields(to + 2, from->sub_codes, 8, 1, 2, 4);
    store_fields(to + 4, from->sub_codes, 8, 1, 4, 0);
    store_fields(to + 8, from->codes, 256, 16, 4, 0);
}

#endif
