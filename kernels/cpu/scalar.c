/* Plain C: the reference for every other instruction set. */
#include "kernels/cpu/tile.h"

TD_INLINE void store_groups(uint8_t *restrict dst, const td_tile *restrict tile, size_t count,
                            size_t group, bool has_offsets, td_target to)
{
    for (size_t at = 0; at < count; at += 16) {
        /* Subtracting zero, unlike adding it, keeps a negative zero. */
        float scale = tile->scales[at / group],
              offset = has_offsets ? tile->offsets[at / group] : 0;
        for (size_t i = 0; i < 16; i++)
            td_write_float(dst + (at + i) * TD_TARGET_BYTES(to),
                           scale * (float)tile->codes[at + i] - offset, to);
    }
}

void td_store_tile_c(uint8_t *restrict dst, const td_tile *restrict tile, size_t count,
                     size_t group, bool has_offsets, td_target to)
{
    if (to == TD_TO_F32)
        store_groups(dst, tile, count, group, has_offsets, TD_TO_F32);
    else if (to == TD_TO_F16)
        store_groups(dst, tile, count, group, has_offsets, TD_TO_F16);
    else if (to == TD_TO_BF16)
        store_groups(dst, tile, count, group, has_offsets, TD_TO_BF16);
    else
        store_groups(dst, tile, count, group, has_offsets, TD_TO_F64);
}

TD_INLINE void store_tile(uint8_t *restrict dst, const td_tile *restrict tile, size_t group,
                          bool has_offsets, td_target to)
{
    td_store_tile_c(dst, tile, TD_TILE, group, has_offsets, to);
}

TD_BLOCK_TYPES(TD_DEFINE_BLOCK_KERNELS)

#define DEFINE_PLAIN_KERNELS(ID, name, type_class, bytes, exact, ...)                           \
    TD_INLINE void convert_##name(uint8_t *restrict dst, const uint8_t *restrict src, size_t n, \
                                  td_target to)                                                 \
    {                                                                                           \
        for (size_t i = 0; i < n; i++)                                                          \
            td_write_##exact(dst + i * TD_TARGET_BYTES(to), td_read_##name(src + i * (bytes)),  \
                             to);                                                               \
    }                                                                                           \
    TD_DEFINE_FLOAT_KERNELS(name)                                                               \
    TD_DEFINE_KERNEL(name, I64)

TD_PLAIN_TYPES(DEFINE_PLAIN_KERNELS)

#define DEFINE_SUBBYTE_KERNELS(ID, name, type_class, elements, exact)                           \
    TD_INLINE void convert_##name(uint8_t *restrict dst, const uint8_t *restrict src, size_t n, \
                                  td_target to)                                                 \
    {                                                                                           \
        for (size_t i = 0; i < n * (elements); i++)                                             \
            td_write_##exact(dst + i * TD_TARGET_BYTES(to), td_read_##name(src, i), to);        \
    }                                                                                           \
    TD_DEFINE_FLOAT_KERNELS(name)                                                               \
    TD_DEFINE_KERNEL(name, I64)

TD_SUBBYTE_TYPES(DEFINE_SUBBYTE_KERNELS)

#define USE_PLAIN_KERNELS(ID, name, ...) \
    TD_USE_FLOAT_KERNELS(ID, name, )     \
    kernels->convert[TD_##ID][TD_TO_I64] = name##_to_I64;

void td_kernels_use_scalar(td_kernels *kernels)
{
    TD_PLAIN_TYPES(USE_PLAIN_KERNELS)
    TD_SUBBYTE_TYPES(USE_PLAIN_KERNELS)
    TD_BLOCK_TYPES(TD_USE_FLOAT_KERNELS)
}
