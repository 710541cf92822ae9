/* The vector kernels of the block types. See vector.h.
 *
 * Everything is inlined and unrolled, with the type and the target as constants. */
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

TD_INLINE bool is_finite(float value)
{
    return td_bits_of(value) << 1 < 0xFF000000u;
}

/* With AVX2, widening codes that are in a register takes a slow shuffle across its halves, and
 * widening them on the way from memory does not. */
enum { WIDENS_FROM_MEMORY = LANES == 8 };

TD_INLINE v_f32 scale(v_f32 codes, const td_unpacked *parts, size_t at, block_type type)
{
    size_t group = at / type.group;
#if LANES == 8
    if (type.has_offsets) /* the product is exact in every such type, so fusing changes no bit */
        return _mm256_fmsub_ps(codes, _mm256_set1_ps(parts->scales[group]),
                               _mm256_set1_ps(parts->offsets[group]));
#endif
    v_f32 product = codes * parts->scales[group];
    return type.has_offsets ? product - parts->offsets[group] : product;
}

TD_INLINE v_f32 dequantize(const int8_t *codes, const td_unpacked *parts, size_t at,
                           block_type type)
{
    v_i32 wide = load_codes(codes);
#if LANES == 8
    /* A short block is best left in registers, but gcc would move halves of them about. */
    if (type.elements == 32 && type.bytes < type.elements) {
        __m128i both = _mm_loadu_si128((const __m128i_u *)(codes - at % STEP));
        wide = (v_i32)_mm256_cvtepi8_epi32(at % STEP ? _mm_unpackhi_epi64(both, both) : both);
    }
#endif
    return scale(__builtin_convertvector(wide, v_f32), parts, at, type);
}

#if LANES == 16
#include "kernels/cpu/avx512_nibbles.h"
#elif LANES == 8
#include "kernels/cpu/avx2_nibbles.h"
#else
#define reads_nibbles(type, to) ((void)(to), false)
#define store_nibbles(dst, block, parts, at, type, to) (void)0
#endif

#if LANES == 16
#include "kernels/cpu/avx512_sixes.h"
#else
#define reads_sixes(type, to) false
#define scale_sixes(parts, block) (void)0
#define store_sixes(dst, block, parts, at) (void)0
#endif

/* Where the codes lie in a block that they can be widened from as it is; else 0. */
TD_INLINE size_t codes_offset(block_type type)
{
    size_t offset = type.dtype == TD_Q8_0                            ? 2
                    : type.dtype == TD_Q8_1 || type.dtype == TD_Q8_K ? 4
                                                                     : 0;
    return WIDENS_FROM_MEMORY ? offset : 0;
}

TD_INLINE void unpack(td_unpacked *parts, const uint8_t *block, block_type type, td_target to)
{
    if (reads_sixes(type, to)) {
        scale_sixes(parts, block);
        return;
    }
    td_unpacked unused; /* the compiler drops the work that fills it */
    bool needs_codes = !reads_nibbles(type, to) && !codes_offset(type);
    type.unpack(needs_codes ? parts->codes : unused.codes, parts->scales, parts->offsets, block);
    if (WIDENS_FROM_MEMORY && needs_codes && type.group > 32)
        __asm__("" : "+m"(parts->codes));
}

TD_INLINE void store_block(uint8_t *restrict dst, const uint8_t *restrict block,
                           const td_unpacked *parts, block_type type, td_target to)
{
    const int8_t *codes =
        codes_offset(type) ? (const int8_t *)block + codes_offset(type) : parts->codes;
    const uint8_t *opaque = block; /* or gcc gives each prefetch a loop counter, and spills them */
    __asm__("" : "+r"(opaque));
    TD_UNROLL(32)
    for (size_t at = 0; at < type.elements; at += STEP, dst += STEP * TD_TARGET_BYTES(to)) {
        /* Prefetches are spread among the stores, and the compiler is kept from bunching either. */
        prefetch(opaque, type.bytes, at * type.bytes / type.elements,
                 (at + STEP) * type.bytes / type.elements);
        __asm__ volatile("");
        if (reads_nibbles(type, to))
            store_nibbles(dst, block, parts, at, type, to);
        else if (reads_sixes(type, to))
            store_sixes(dst, block, parts, at);
        else
            store_step(dst,
                       (v_pair){dequantize(codes + at, parts, at, type),
                                dequantize(codes + at + LANES, parts, at + LANES, type)},
                       to);
    }
}

TD_INLINE void convert_block(uint8_t *restrict dst, const uint8_t *restrict block,
                             const td_unpacked *parts, block_type type, td_target to)
{
    /* Finite scales and offsets cannot give a NaN, so only the reference needs the NaN rule. */
    bool finite =
        is_finite(parts->scales[0]) && (!type.has_offsets || is_finite(parts->offsets[0]));
    if (__builtin_expect(finite, true))
        store_block(dst, block, parts, type, to);
    else
        type.decode_c(dst, block, 1, to);
}

TD_INLINE void convert_blocks(uint8_t *restrict dst, const uint8_t *restrict src, size_t n,
                              block_type type, td_target to)
{
    size_t dst_bytes = type.elements * TD_TARGET_BYTES(to);
    if (type.group == type.elements) {
        /* A block with one scale goes from the unpacker to the store in registers. */
        for (; n; n--, src += type.bytes, dst += dst_bytes) {
            td_unpacked parts;
            unpack(&parts, src, type, to);
            convert_block(dst, src, &parts, type, to);
        }
    } else if (n) {
        /* The others are unpacked into memory, where loads widen codes and broadcast scales for
         * nothing, and one block ahead, so that those loads do not wait. */
        td_unpacked turns[2], *now = &turns[0], *next = &turns[1];
        unpack(now, src, type, to);
        for (; n; n--, src += type.bytes, dst += dst_bytes) {
            if (n > 1)
                unpack(next, src + type.bytes, type, to);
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
