/* NEON on AArch64. vector.h says what each primitive does. */
#include <arm_neon.h>

#define TD_USE_NEON
#define LANES 4
#include "kernels/cpu/lanes.h"

TD_INLINE v_i32 load_codes(const int8_t *src)
{
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(td_load_u32(src)))));
}

TD_INLINE v_u16 load_high_bytes(const uint8_t *src)
{
    return vshll_n_u8(vld1_u8(src), 8);
}

TD_INLINE v_f32 load_bf16(const uint8_t *src)
{
    return (v_f32)vshll_n_u16(vreinterpret_u16_u8(vld1_u8(src)), 16);
}

TD_INLINE v_f32 load_f16(const uint8_t *src)
{
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(src)));
}

TD_INLINE v_pair widen_f16(v_u16 bits)
{
    float16x8_t both = vreinterpretq_f16_u16(bits);
    return (v_pair){vcvt_f32_f16(vget_low_f16(both)), vcvt_high_f32_f16(both)};
}

TD_INLINE v_f32 multiply_add(float factor, v_f32 values, v_f32 sums)
{
    return vfmaq_n_f32(sums, values, factor);
}

TD_INLINE bool has_nan(v_f32 values)
{
    return !vminvq_u32(vceqq_f32(values, values));
}

TD_INLINE v_f32 with_one_nan(v_f32 values)
{
    return vbslq_f32(vceqq_f32(values, values), values, (v_f32)vdupq_n_u32(TD_NAN_F32));
}

TD_INLINE void store_f16(uint8_t *dst, v_f32 values)
{
    vst1_u8(dst, vreinterpret_u8_f16(vcvt_f16_f32(values)));
}

TD_INLINE v_u16 high_halves(v_u32 low, v_u32 high)
{
    return vuzp2q_u16((v_u16)low, (v_u16)high);
}

#include "kernels/cpu/vector.h"

void td_kernels_use_neon(td_kernels *kernels)
{
    use_vector_kernels(kernels, TD_ISA_NEON);
}
