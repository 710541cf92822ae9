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
