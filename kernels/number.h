/* Unaligned loads and the scalar float conversions that define what every kernel must produce. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "kernels/portable.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "tensord needs a little-endian machine"
#endif

/* Every NaN that a conversion yields is this one, so that all instruction sets agree. */
#define TD_NAN_F16 0x7E00u
#define TD_NAN_BF16 0x7FC0u
#define TD_NAN_F32 0x7FC00000u
#define TD_NAN_F64 0x7FF8000000000000u

#define TD_DEFINE_LOAD(name, type)               \
    TD_INLINE type td_load_##name(const void *p) \
    {                                            \
        type value;                              \
        memcpy(&value, p, sizeof value);         \
        return value;                            \
    }
TD_DEFINE_LOAD(u16, uint16_t)
TD_DEFINE_LOAD(u32, uint32_t)
TD_DEFINE_LOAD(u64, uint64_t)
TD_DEFINE_LOAD(f32, float)
TD_DEFINE_LOAD(f64, double)
#undef TD_DEFINE_LOAD

TD_INLINE uint32_t td_bits_of(float value)
{
    return td_load_u32(&value);
}

TD_INLINE float td_float_of(uint32_t bits)
{
    return td_load_f32(&bits);
}

TD_INLINE float td_f16_to_f32(uint16_t half)
{
#if defined(TD_USE_AVX2)
    return _cvtsh_ss(half);
#elif defined(TD_USE_NEON)
    return vgetq_lane_f32(vcvt_f32_f16(vreinterpret_f16_u16(vdup_n_u16(half))), 0);
#else
    uint32_t sign = (uint32_t)(half & 0x8000u) << 16, magnitude = half & 0x7FFFu;
    if (magnitude < 0x0400u)
        return td_float_of(sign | td_bits_of((float)magnitude * 0x1p-24f));
    uint32_t rebias = magnitude >= 0x7C00u ? 255u - 31u : 127u - 15u;
    return td_float_of(sign | ((magnitude << 13) + (rebias << 23)));
#endif
}

TD_INLINE float td_load_f16(const void *p)
{
    return td_f16_to_f32(td_load_u16(p));
}

/* The magnitude of an FP8 or FP4 code, its sign removed, read as if no code were special. */
TD_INLINE float td_small_float(uint32_t magnitude, unsigned mantissa_bits, unsigned bias)
{
    if (magnitude < 1u << mantissa_bits)
        return (float)magnitude * td_float_of((128u - bias - mantissa_bits) << 23);
    return td_float_of((magnitude << (23 - mantissa_bits)) + ((127u - bias) << 23));
}

/* Drops the low `count` bits, rounding to nearest and ties to even. */
TD_INLINE uint32_t td_round_off(uint32_t bits, unsigned count)
{
    return (bits + (1u << (count - 1)) - 1u + (bits >> count & 1u)) >> count;
}

TD_INLINE uint16_t td_f32_to_f16(float value)
{
    uint32_t bits = td_bits_of(value), sign = bits >> 16 & 0x8000u, magnitude = bits & 0x7FFFFFFFu;
    if (magnitude > 0x7F800000u)
        return TD_NAN_F16;
    if (magnitude >= td_bits_of(65520.0f))
        return (uint16_t)(sign | 0x7C00u);
    /* Floats near 0.5 are 2^-24 apart, like f16 subnormals, so this addition does the rounding. */
    if (magnitude < td_bits_of(0x1p-14f))
        return (uint16_t)(sign | (td_bits_of(td_float_of(magnitude) + 0.5f) - td_bits_of(0.5f)));
    return (uint16_t)(sign | td_round_off(magnitude - ((127u - 15u) << 23), 13));
}

TD_INLINE uint16_t td_f32_to_bf16(float value)
{
    return (uint16_t)(value != value ? TD_NAN_BF16 : td_round_off(td_bits_of(value), 16));
}

/* Rounds to odd: truncates, then sets the last bit if anything was lost. Rounding the result to f16
 * or bf16 then gives the same as rounding the f64 directly. */
TD_INLINE float td_f64_to_odd_f32(double value)
{
    float nearest = (float)value;
    if ((double)nearest == value || value != value)
        return nearest;
    bool overshot = value > 0 ? (double)nearest > value : (double)nearest < value;
    return td_float_of((td_bits_of(nearest) - (overshot ? 1u : 0u)) | 1u);
}

TD_INLINE float td_u64_to_odd_f32(uint64_t value)
{
    /* Replaces the low 11 bits by one sticky bit, so that the conversion to f64 is exact. */
    if (value >> 53)
        value = (value & ~UINT64_C(0x7FF)) | (value & 0x7FFu ? 0x800u : 0u);
    return td_f64_to_odd_f32((double)value);
}

TD_INLINE float td_i64_to_odd_f32(int64_t value)
{
    return value < 0 ? -td_u64_to_odd_f32(0 - (uint64_t)value) : td_u64_to_odd_f32((uint64_t)value);
}
