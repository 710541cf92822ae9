/* The vector kernels of the block types. See vector.h.
 *
 * Everything is inlined and unrolled with the type and the target as constants, so that most codes
 * go from the unpacker to the store in registers. */
#pragma once

#include "kernels/blocks/blocks.h"
#include "kernels/cpu/vector_io.h"

typedef struct block_type {
    td_dtype dtype;
    size_t elements, bytes, group;
    bool has_offsets;
    void (*unpack)(int8_t *restrict codes, float *restrict scales, float *restrict offsets,
                   const uint8_t *restrict block);
    void (*decode_c)(uint8_t *restrict dst, const uint8_t *restrict src, size_t blocks,
                     td_target to);
} block_type;

/* Lookups in a grid are too slow and too many to keep in registers. */
TD_INLINE bool uses_grid(td_dtype t)
{
    return t == TD_IQ1_S || t == TD_IQ1_M || t == TD_IQ2_XXS || t == TD_IQ2_XS || t == TD_IQ2_S ||
           t == TD_IQ3_XXS || t == TD_IQ3_S;
}

/* An unpacker runs twice on a block: early for the scales and offsets, and as the values are stored
 * for the codes. Each time, the compiler drops the work whose result is unused. */
TD_INLINE void unpack_early(td_unpacked *early, const uint8_t *block, block_type type)
{
    td_unpacked unused;
    type.unpack(uses_grid(type.dtype) ? early->codes : unused.codes, early->scales, early->offsets,
                block);
}

TD_INLINE const int8_t *unpack_codes(td_unpacked *late, const td_unpacked *early,
                                     const uint8_t *block, block_type type)
{
    if (uses_grid(type.dtype))
        return early->codes;
    type.unpack(late->codes, late->scales, late->offsets, block);
    return late->codes;
}

TD_INLINE bool is_finite(float value)
{
    return td_bits_of(value) << 1 < 0xFF000000u;
}

TD_INLINE v_f32 dequantize(v_i32 codes, const td_unpacked *early, size_t at, block_type type)
{
    /* The product is exact in every type with offsets, so the compiler may fuse the two steps. */
    v_f32 product = __builtin_convertvector(codes, v_f32) * early->scales[at / type.group];
    return type.has_offsets ? product - early->offsets[at / type.group] : product;
}

#if LANES == 16
#include "kernels/cpu/avx512_nibbles.h"
#endif

TD_INLINE void convert_block(uint8_t *restrict dst, const uint8_t *restrict block,
                             const td_unpacked *early, block_type type, td_target to)
{
    /* Finite scales and offsets cannot give a NaN, so only the reference needs the NaN rule. */
    if (__builtin_expect(!is_finite(early->scales[0]) ||
                             (type.has_offsets && !is_finite(early->offsets[0])),
                         0)) {
        type.decode_c(dst, block, 1, to);
        return;
    }
    td_unpacked late;
    const int8_t *codes = unpack_codes(&late, early, block, type);
    TD_UNROLL(32)
    for (size_t at = 0; at < type.elements; at += STEP, dst += STEP * TD_TARGET_BYTES(to)) {
        /* Prefetches are spread among the stores, and the compiler is kept from bunching either. */
        prefetch(block, at * type.bytes / type.elements, (at + STEP) * type.bytes / type.elements);
        __asm__ volatile("");
#if LANES == 16
        if (store_nibbles(dst, block, early, at, type, to))
            continue;
#endif
        store_step(dst,
                   (v_pair){dequantize(load_codes(codes + at), early, at, type),
                            dequantize(load_codes(codes + at + LANES), early, at + LANES, type)},
                   to);
    }
}

TD_INLINE void convert_blocks(uint8_t *restrict dst, const uint8_t *restrict src, size_t n,
                              block_type type, td_target to)
{
    size_t dst_bytes = type.elements * TD_TARGET_BYTES(to);
    if (type.group == type.elements) {
        for (; n; n--, src += type.bytes, dst += dst_bytes) {
            td_unpacked early;
            unpack_early(&early, src, type);
            convert_block(dst, src, &early, type, to);
        }
    } else if (n) {
        /* Many scales take long to work out, so that is done one block ahead, into memory, from
         * where a load can broadcast each for nothing. */
        td_unpacked turns[2], *now = &turns[0], *next = &turns[1];
        unpack_early(now, src, type);
        for (; n; n--, src += type.bytes, dst += dst_bytes) {
            unpack_early(next, n > 1 ? src + type.bytes : src, type);
            convert_block(dst, src, now, type, to);
            td_unpacked *done = now;
            now = next;
            next = done;
        }
    }
}

#define DEFINE_BLOCK_KERNELS(ID, name, elements, bytes, group, has_offsets, ggml_id)               \
    TD_INLINE void convert_##name(uint8_t *restrict dst, const uint8_t *restrict src, size_t n,    \
                                  td_target to)                                                    \
    {                                                                                              \
        block_type type = {                                                                        \
            TD_##ID, elements, bytes, group, has_offsets, td_unpack_##name, td_decode_##name##_c}; \
        convert_blocks(dst, src, n, type, to);                                                     \
    }                                                                                              \
    TD_DEFINE_KERNELS(name, convert_##name)

TD_BLOCK_TYPES(DEFINE_BLOCK_KERNELS)
