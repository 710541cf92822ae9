/* The vector kernels, written once. An instruction set's file includes lanes.h, defines these
 * primitives, none of which may assume alignment, and then includes this file:
 *
 *   load_codes        LANES int8, widened
 *   load_high_bytes   STEP bytes, each as the top of a 16-bit lane
 *   load_bf16         LANES bf16, widened
 *   load_f16          LANES f16, widened
 *   widen_f16         the same for a register of STEP
 *   has_nan           whether any lane is a NaN
 *   with_one_nan      makes every NaN TD_NAN_F32
 *   multiply_add      a float times a register, plus another, rounded once
 *   store_f16         rounds LANES floats to nearest even
 *   high_halves       the top 16 bits of each lane of two registers, in order */
#pragma once

#include "kernels/blocks/blocks.h"
#include "kernels/isa.h"
#include "kernels/plain.h"

/* ---- Fetching and storing ---- */

enum { CACHE_LINE = 64, FAR_BYTES = 32768, NEAR_BYTES = 4096, NEAR_STEP = 3072 };

/* Prefetches ahead of the cache lines that start in bytes [from, to) of a block of `size` bytes.
 * The far prefetch goes only to L2, because L1's miss buffers are busy with our stores. The near
 * ones bring the line on to L1.
 *
 * Among such stores a Zen 5 seems to drop most prefetches, so the near one is repeated at several
 * distances. Short blocks use one distance, since several of them share a line. */
TD_INLINE void prefetch(const uint8_t *block, size_t size, size_t from, size_t to)
{
    size_t distances = size < CACHE_LINE / 2 ? 1 : 4;
    TD_UNROLL(2)
    for (size_t at = (from + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE; at < to; at += CACHE_LINE) {
        TD_UNROLL(4)
        for (size_t i = 0; i < distances; i++)
            __builtin_prefetch(block + at + NEAR_BYTES + i * NEAR_STEP, 0, 3);
        __builtin_prefetch(block + at + FAR_BYTES, 0, 2);
    }
}

/* A NaN among the values must be TD_NAN_F32, which each target's conversion maps to its own. */
TD_INLINE void store_step(uint8_t *dst, v_pair values, td_target to)
{
    if (to == TD_TO_F32) {
        memcpy(dst, &values.low, sizeof(v_f32));
        memcpy(dst + sizeof(v_f32), &values.high, sizeof(v_f32));
    } else if (to == TD_TO_F16) {
        store_f16(dst, values.low);
        store_f16(dst + 2 * LANES, values.high);
    } else {
        v_u16 bits = high_halves(round_to_bf16(values.low), round_to_bf16(values.high));
        memcpy(dst, &bits, sizeof bits);
    }
}

/* ---- Block types. All is inlined and unrolled, with the type and the target as constants ---- */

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
    /* The codes of a short block are still in a register. Selecting its half here keeps gcc from
     * adding moves. */
    if (type.elements == 32 && type.bytes < type.elements) {
        __m128i both = _mm_loadu_si128((const __m128i_u *)(codes - at % STEP));
        wide = (v_i32)_mm256_cvtepi8_epi32(at % STEP ? _mm_unpackhi_epi64(both, both) : both);
    }
#endif
    return scale(__builtin_convertvector(wide, v_f32), parts, at, type);
}

#include "kernels/cpu/shortcuts.h"

/* The offset of the codes in a block that already stores them as int8, if they are to be loaded
 * straight from there. Otherwise 0. */
TD_INLINE size_t codes_offset(block_type type)
{
    size_t offset = type.dtype == TD_Q8_0                            ? 2
                    : type.dtype == TD_Q8_1 || type.dtype == TD_Q8_K ? 4
                                                                     : 0;
    return WIDENS_FROM_MEMORY ? offset : 0;
}

TD_INLINE void unpack(td_unpacked *parts, const uint8_t *block, block_type type, td_target to)
{
    if (reads_q6_k(type, to)) {
        scale_q6_k(parts, block);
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
        /* Prefetches alternate with stores. The empty asm keeps them in that order. */
        prefetch(opaque, type.bytes, at * type.bytes / type.elements,
                 (at + STEP) * type.bytes / type.elements);
        __asm__ volatile("");
        if (reads_nibbles(type, to))
            store_nibbles(dst, block, parts, at, type, to);
        else if (reads_q6_k(type, to))
            store_q6_k(dst, block, parts, at);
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
        /* Other blocks are unpacked into memory, because a load can widen codes or broadcast a
         * scale at no extra cost. Unpacking runs one block ahead, so that those loads do not wait
         * for its stores. */
        td_unpacked buffers[2], *now = &buffers[0], *next = &buffers[1];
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

/* ---- Plain floats ---- */

TD_INLINE v_f32 load_f32(const uint8_t *src)
{
    v_f32 values;
    memcpy(&values, src, sizeof values);
    return values;
}

/* Each read_<name> gives STEP elements of a plain type, ready for store_step. */
#define DEFINE_READ(name, bytes)                                           \
    TD_INLINE v_pair read_##name(const uint8_t *src)                       \
    {                                                                      \
        return (v_pair){with_one_nan(load_##name(src)),                    \
                        with_one_nan(load_##name(src + LANES * (bytes)))}; \
    }
DEFINE_READ(f32, 4)
DEFINE_READ(f16, 2)
DEFINE_READ(bf16, 2)

/* `mask` is a comparison's result. */
TD_INLINE v_u16 choose(v_u16 mask, v_u16 then, v_u16 otherwise)
{
    return (mask & then) | (~mask & otherwise);
}

/* Every FP8 value is an f16 times a power of two, so the f16 hardware deals with subnormals. */
TD_INLINE v_pair widen_f8(v_u16 f16, v_u16 is_nan, float factor)
{
    v_pair values = widen_f16(choose(is_nan, (v_u16){0} + TD_NAN_F16, f16));
    return (v_pair){values.low * factor, values.high * factor};
}

TD_INLINE v_pair read_e5m2(const uint8_t *src)
{
    v_u16 codes = load_high_bytes(src);
    return widen_f8(codes, (v_u16)((codes & 0x7F00) > 0x7C00), 1);
}

TD_INLINE v_pair read_e5m2fnuz(const uint8_t *src)
{
    /* Halved before it is widened, or the top exponent would read as infinity. */
    v_u16 codes = load_high_bytes(src), magnitude = codes & 0x7F00;
    v_u16 f16 = codes - choose((v_u16)(magnitude < 0x0800), magnitude >> 1, (v_u16){0} + 0x0400);
    return widen_f8(f16, (v_u16)(codes == 0x8000), 1);
}

TD_INLINE v_u16 e4m3_as_f16(v_u16 codes)
{
    return (codes & 0x8000) | (codes >> 1 & 0x3F80);
}

TD_INLINE v_pair read_e4m3(const uint8_t *src)
{
    v_u16 codes = load_high_bytes(src);
    return widen_f8(e4m3_as_f16(codes), (v_u16)((codes & 0x7F00) == 0x7F00), 0x1p8f);
}

TD_INLINE v_pair read_e4m3fnuz(const uint8_t *src)
{
    v_u16 codes = load_high_bytes(src);
    return widen_f8(e4m3_as_f16(codes), (v_u16)(codes == 0x8000), 0x1p7f);
}

// clang-format off
/* The types that weights come in; the other plain types stay with plain C. */
#define VECTOR_TYPES(X)         \
    X(F32,         f32,      4) \
    X(F16,         f16,      2) \
    X(BF16,        bf16,     2) \
    X(F8_E5M2,     e5m2,     1) \
    X(F8_E5M2FNUZ, e5m2fnuz, 1) \
    X(F8_E4M3,     e4m3,     1) \
    X(F8_E4M3FNUZ, e4m3fnuz, 1)
// clang-format on

#define DEFINE_PLAIN_KERNELS(ID, name, bytes)                                                     \
    TD_INLINE void convert_##name(uint8_t *restrict dst, const uint8_t *restrict src, size_t n,   \
                                  td_target to)                                                   \
    {                                                                                             \
        size_t i = 0;                                                                             \
        for (; i + STEP <= n; i += STEP) {                                                        \
            prefetch(src + i * (bytes), STEP * (bytes), 0, STEP * (bytes));                       \
            store_step(dst + i * TD_TARGET_BYTES(to), read_##name(src + i * (bytes)), to);        \
        }                                                                                         \
        for (; i < n; i++)                                                                        \
            td_write_float(dst + i * TD_TARGET_BYTES(to), td_read_##name(src + i * (bytes)), to); \
    }                                                                                             \
    TD_DEFINE_KERNELS(name, convert_##name)

VECTOR_TYPES(DEFINE_PLAIN_KERNELS)

#include "kernels/cpu/lora.h"

static void use_vector_kernels(td_kernels *kernels, td_isa isa)
{
    kernels->isa = isa;
    VECTOR_TYPES(TD_USE_KERNELS)
    TD_BLOCK_TYPES(TD_USE_KERNELS)
    TD_USE_LORA_KERNELS
}
