/* The block kernels, written once for all instruction sets: unpack a tile of 256 elements, then
 * hand it to the including file's store_tile(), which scales, narrows and stores. */
#pragma once

#include "kernels/blocks/blocks.h"
#include "kernels/cpu/isa.h"
#include "kernels/plain.h"

enum { TD_TILE = TD_MAX_BLOCK_ELEMENTS, TD_TILE_GROUPS = TD_TILE / 16, TD_PREFETCH_BYTES = 1024 };

typedef struct td_tile {
    _Alignas(64) int8_t codes[TD_TILE];
    float scales[TD_TILE_GROUPS], offsets[TD_TILE_GROUPS];
} td_tile;

/* The reference store, and every set's way with a tile that is partial or may hold a NaN. */
void td_store_tile_c(uint8_t *restrict dst, const td_tile *restrict tile, size_t count,
                     size_t group, bool has_offsets, td_target to);

/* Finite scales and offsets cannot give a NaN, which lets a vector store skip the NaN rule. */
TD_INLINE bool td_tile_is_finite(const td_tile *tile, size_t group, bool has_offsets)
{
    uint32_t carry = 0; /* adding one to an all-ones exponent carries into the top bit */
    for (size_t g = 0; g < TD_TILE / group; g++) {
        carry |= (td_bits_of(tile->scales[g]) & 0x7F800000u) + 0x00800000u;
        if (has_offsets)
            carry |= (td_bits_of(tile->offsets[g]) & 0x7F800000u) + 0x00800000u;
    }
    return !(carry >> 31);
}

#define TD_DEFINE_BLOCK_KERNELS(ID, name, elements, bytes, group, has_offsets, ggml_id)         \
    TD_INLINE void unpack_##name(td_tile *restrict tile, const uint8_t *restrict src, size_t n) \
    {                                                                                           \
        for (size_t b = 0; b < n; b++)                                                          \
            td_unpack_##name(tile->codes + b * (elements),                                      \
                             tile->scales + b * (elements) / (group),                           \
                             tile->offsets + b * (elements) / (group), src + b * (bytes));      \
    }                                                                                           \
    TD_INLINE void convert_##name(uint8_t *restrict dst, const uint8_t *restrict src, size_t n, \
                                  td_target to)                                                 \
    {                                                                                           \
        const size_t per_tile = TD_TILE / (elements), tile_bytes = per_tile * (bytes);          \
        td_tile tile;                                                                           \
        for (; n >= per_tile; n -= per_tile) {                                                  \
            for (size_t line = 0; line < tile_bytes; line += 64)                                \
                __builtin_prefetch(src + TD_PREFETCH_BYTES + line);                             \
            unpack_##name(&tile, src, per_tile);                                                \
            store_tile(dst, &tile, group, has_offsets, to);                                     \
            src += tile_bytes;                                                                  \
            dst += TD_TILE * TD_TARGET_BYTES(to);                                               \
        }                                                                                       \
        if (n) {                                                                                \
            unpack_##name(&tile, src, n);                                                       \
            td_store_tile_c(dst, &tile, (elements)*n, group, has_offsets, to);                  \
        }                                                                                       \
    }                                                                                           \
    TD_DEFINE_FLOAT_KERNELS(name)
