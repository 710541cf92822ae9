/* One element of a plain type: td_read_<name> gives it in the C type that holds it exactly, and
 * td_write_<that C type> rounds it once to a target. */
#pragma once

#include "kernels/kernels.h"
#include "kernels/number.h"

#define TD_DEFINE_READ(name, stored, exact)            \
    TD_INLINE exact td_read_##name(const uint8_t *src) \
    {                                                  \
        stored value;                                  \
        memcpy(&value, src, sizeof value);             \
        return (exact)value;                           \
    }
TD_DEFINE_READ(u8, uint8_t, int64_t)
TD_DEFINE_READ(i8, int8_t, int64_t)
TD_DEFINE_READ(u16, uint16_t, int64_t)
TD_DEFINE_READ(i16, int16_t, int64_t)
TD_DEFINE_READ(u32, uint32_t, int64_t)
TD_DEFINE_READ(i32, int32_t, int64_t)
TD_DEFINE_READ(u64, uint64_t, uint64_t)
TD_DEFINE_READ(i64, int64_t, int64_t)
TD_DEFINE_READ(f32, float, float)
TD_DEFINE_READ(f64, double, double)
#undef TD_DEFINE_READ

TD_INLINE int64_t td_read_b8(const uint8_t *src)
{
    return *src != 0;
}

TD_INLINE float td_read_f16(const uint8_t *src)
{
    return td_load_f16(src);
}

TD_INLINE float td_read_bf16(const uint8_t *src)
{
    return td_float_of((uint32_t)td_load_u16(src) << 16);
}

TD_INLINE float td_f8_to_f32(uint32_t code, unsigned mantissa_bits, unsigned bias, bool is_nan)
{
    uint32_t magnitude = td_bits_of(td_small_float(code & 0x7Fu, mantissa_bits, bias));
    return td_float_of(is_nan ? TD_NAN_F32 : (code & 0x80u) << 24 | magnitude);
}

TD_INLINE float td_read_e5m2(const uint8_t *src)
{
    return td_f16_to_f32((uint16_t)(*src << 8));
}

TD_INLINE float td_read_e4m3(const uint8_t *src)
{
    return td_f8_to_f32(*src, 3, 7, (*src & 0x7F) == 0x7F);
}

TD_INLINE float td_read_e4m3fnuz(const uint8_t *src)
{
    return td_f8_to_f32(*src, 3, 8, *src == 0x80);
}

TD_INLINE float td_read_e5m2fnuz(const uint8_t *src)
{
    return td_f8_to_f32(*src, 2, 16, *src == 0x80);
}

/* 2^(code - 127), which for code 0 is a subnormal. */
TD_INLINE float td_read_e8m0(const uint8_t *src)
{
    return td_float_of(*src == 0xFF ? TD_NAN_F32 : *src ? (uint32_t)*src << 23 : 0x00400000u);
}

/* The readers of TD_SUBBYTE_TYPES give element i of the array at src. Low bits come first. */
TD_INLINE int64_t td_read_u4(const uint8_t *src, size_t i)
{
    return src[i / 2] >> 4 * (i % 2) & 15;
}

TD_INLINE int64_t td_read_u2(const uint8_t *src, size_t i)
{
    return src[i / 4] >> 2 * (i % 4) & 3;
}

TD_INLINE int64_t td_read_i4(const uint8_t *src, size_t i)
{
    return (td_read_u4(src, i) ^ 8) - 8;
}

TD_INLINE int64_t td_read_i2(const uint8_t *src, size_t i)
{
    return (td_read_u2(src, i) ^ 2) - 2;
}

TD_INLINE float td_read_f4(const uint8_t *src, size_t i)
{
    uint32_t code = (uint32_t)td_read_u4(src, i);
    return td_float_of((code & 8u) << 28 | td_bits_of(td_small_float(code & 7u, 1, 1)));
}

TD_INLINE bool td_target_is_half(td_target to)
{
    return to == TD_TO_F16 || to == TD_TO_BF16;
}

TD_INLINE void td_write_f64(uint8_t *dst, double value)
{
    uint64_t bits = value != value ? TD_NAN_F64 : td_load_u64(&value);
    memcpy(dst, &bits, sizeof bits);
}

TD_INLINE void td_write_float(uint8_t *dst, float value, td_target to)
{
    if (td_target_is_half(to)) {
        uint16_t bits = to == TD_TO_F16 ? td_f32_to_f16(value) : td_f32_to_bf16(value);
        memcpy(dst, &bits, sizeof bits);
    } else if (to == TD_TO_F32) {
        uint32_t bits = value != value ? TD_NAN_F32 : td_bits_of(value);
        memcpy(dst, &bits, sizeof bits);
    } else {
        td_write_f64(dst, (double)value);
    }
}

TD_INLINE void td_write_double(uint8_t *dst, double value, td_target to)
{
    if (to == TD_TO_F64)
        td_write_f64(dst, value);
    else
        td_write_float(dst, td_target_is_half(to) ? td_f64_to_odd_f32(value) : (float)value, to);
}

TD_INLINE void td_write_int64_t(uint8_t *dst, int64_t value, td_target to)
{
    if (to == TD_TO_I64)
        memcpy(dst, &value, sizeof value);
    else if (to == TD_TO_F64)
        td_write_f64(dst, (double)value);
    else
        td_write_float(dst, td_target_is_half(to) ? td_i64_to_odd_f32(value) : (float)value, to);
}

TD_INLINE void td_write_uint64_t(uint8_t *dst, uint64_t value, td_target to)
{
    if (to == TD_TO_F64)
        td_write_f64(dst, (double)value);
    else
        td_write_float(dst, td_target_is_half(to) ? td_u64_to_odd_f32(value) : (float)value, to);
}
