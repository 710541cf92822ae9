/* Plain C: the reference for every other instruction set. */
#include "kernels/blocks/blocks.h"
#include "kernels/isa.h"
#include "kernels/lora/reference.h"
#include "kernels/plain.h"

TD_INLINE void store_groups(uint8_t *restrict dst, const td_unpacked *restrict block, size_t groups,
                            size_t group, td_target to)
{
    for (size_t g = 0; g < groups; g++)
        for (size_t at = g * group; at < (g + 1) * group; at += TD_SMALLEST_GROUP)
            for (size_t i = 0; i < TD_SMALLEST_GROUP; i++)
                td_write_float(dst + (at + i) * TD_TARGET_BYTES(to),
                               block->scales[g] * (float)block->codes[at + i] - block->offsets[g],
                               to);
}

static void store_block(uint8_t *restrict dst, const td_unpacked *restrict block, size_t groups,
                        size_t group, td_target to)
{
    if (to == TD_TO_F32)
        store_groups(dst, block, groups, group, TD_TO_F32);
    else if (to == TD_TO_F16)
        store_groups(dst, block, groups, group, TD_TO_F16);
    else if (to == TD_TO_BF16)
        store_groups(dst, block, groups, group, TD_TO_BF16);
    else
        store_groups(dst, block, groups, group, TD_TO_F64);
}

/* A type without offsets leaves them zero. Subtracting zero, unlike adding it, keeps a -0. */
#define DEFINE_BLOCK_KERNELS(ID, name, elements, bytes, group, ...)                              \
    void td_decode_##name##_c(uint8_t *restrict dst, const uint8_t *restrict src, size_t blocks, \
                              td_target to)                                                      \
    {                                                                                            \
        td_unpacked block = {0};                                                                 \
        for (; blocks--; src += (bytes), dst += TD_TARGET_BYTES(to) * (elements)) {              \
            td_unpack_##name(block.codes, block.scales, block.offsets, src);                     \
            store_block(dst, &block, (elements) / (group), group, to);                           \
        }                                                                                        \
    }                                                                                            \
    TD_DEFINE_KERNELS(name, td_decode_##name##_c)                                                \
    TD_DEFINE_KERNEL(name, td_decode_##name##_c, F64)

TD_BLOCK_TYPES(DEFINE_BLOCK_KERNELS)

/* `read` is an expression for element i of src. */
#define DEFINE_ELEMENT_KERNELS(name, per_block, exact, read)                                    \
    TD_INLINE void convert_##name(uint8_t *restrict dst, const uint8_t *restrict src, size_t n, \
                                  td_target to)                                                 \
    {                                                                                           \
        for (size_t i = 0; i < n * (per_block); i++)                                            \
            td_write_##exact(dst + i * TD_TARGET_BYTES(to), read, to);                          \
    }                                                                                           \
    TD_DEFINE_KERNELS(name, convert_##name)                                                     \
    TD_DEFINE_KERNEL(name, convert_##name, F64)                                                 \
    TD_DEFINE_KERNEL(name, convert_##name, I64)

#define DEFINE_PLAIN_KERNELS(ID, name, type_class, bytes, exact, ...) \
    DEFINE_ELEMENT_KERNELS(name, 1, exact, td_read_##name(src + i * (bytes)))
#define DEFINE_SUBBYTE_KERNELS(ID, name, type_class, elements, exact) \
    DEFINE_ELEMENT_KERNELS(name, elements, exact, td_read_##name(src, i))

TD_PLAIN_TYPES(DEFINE_PLAIN_KERNELS)
TD_SUBBYTE_TYPES(DEFINE_SUBBYTE_KERNELS)

static void add_lora(const td_lora_tile *tile, td_target type)
{
    td_lora_add_columns(tile, 0, tile->columns, type);
}

TD_DEFINE_LORA_KERNELS(add_lora)

#define USE_BLOCK_KERNELS(ID, name, ...) TD_USE_KERNELS(ID, name, ) TD_USE_KERNEL(ID, name, F64)
#define USE_ELEMENT_KERNELS(ID, name, ...) \
    USE_BLOCK_KERNELS(ID, name, ) TD_USE_KERNEL(ID, name, I64)

void td_kernels_use_scalar(td_kernels *kernels)
{
    TD_PLAIN_TYPES(USE_ELEMENT_KERNELS)
    TD_SUBBYTE_TYPES(USE_ELEMENT_KERNELS)
    TD_BLOCK_TYPES(USE_BLOCK_KERNELS)
    TD_USE_LORA_KERNELS
}
