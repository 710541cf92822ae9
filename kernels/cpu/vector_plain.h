/* The vector kernels of the plain floats. See vector.h. */
#pragma once

#include "kernels/cpu/vector_io.h"
#include "kernels/plain.h"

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
