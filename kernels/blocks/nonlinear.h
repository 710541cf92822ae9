/* ggml's blocks whose nibbles choose among 16 unevenly spaced values. */
#pragma once

#include "kernels/blocks/unpack.h"

TD_TABLE int8_t td_levels_iq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};

/* Twice the E2M1 values. Unlike a lone F4, and like ggml, these have no negative zero. */
TD_TABLE int8_t td_levels_fp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* Replaces 16 codes by the levels that they index. */
TD_INLINE void td_look_up(int8_t *restrict codes, const int8_t *restrict levels)
{
#if defined(TD_USE_AVX2)
    __m128i_u *vector = (__m128i_u *)codes;
    *vector = _mm_shuffle_epi8(*(const __m128i_u *)levels, *vector);
#elif defined(TD_USE_NEON)
    vst1q_s8(codes, vqtbl1q_s8(vld1q_s8(levels), vreinterpretq_u8_s8(vld1q_s8(codes))));
#else
    for (int i = 0; i < 16; i++)
        codes[i] = levels[codes[i]];
#endif
}

/* `width` bytes, 8 or 16, give the levels of their low nibbles, then of their high ones. */
TD_INLINE void td_unpack_levels(int8_t *restrict codes, const uint8_t *restrict src, int width,
                                const int8_t *restrict levels)
{
    td_unpack_nibbles(codes, src, width, 0);
    td_look_up(codes, levels);
    if (width == 16)
        td_look_up(codes + 16, levels);
}

/* f16 scale, 16 bytes of nibbles */
TD_UNPACKER(iq4_nl)
{
    scales[0] = td_load_f16(block);
    td_unpack_levels(codes, block + 2, 16, td_levels_iq4);
}

/* f16 scale, the top bit pairs and then the low nibbles of 8 six-bit scales, 128 bytes of nibbles
 */
TD_UNPACKER(iq4_xs)
{
    float scale = td_load_f16(block);
    uint32_t top = td_load_u16(block + 2), low = td_load_u32(block + 4);
    for (int g = 0; g < 8; g++)
        scales[g] = scale * (float)((int32_t)((low >> 4 * g & 15) | (top >> 2 * g & 3) << 4) - 32);
    TD_UNROLL(8)
    for (int g = 0; g < 8; g++)
        td_unpack_levels(codes + 32 * g, block + 8 + 16 * g, 16, td_levels_iq4);
}

/* E8M0 scale, 16 bytes of nibbles. To ggml 255 is an exponent like any other, not a NaN. */
TD_UNPACKER(mxfp4)
{
    uint32_t exponent = block[0];
    scales[0] = td_float_of(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
    td_unpack_levels(codes, block + 1, 16, td_levels_fp4);
}

/* 4 unsigned E4M3 scales, 32 bytes of nibbles. To ggml 0x7F is zero, and 0xFF a number. */
TD_UNPACKER(nvfp4)
{
    TD_UNROLL(4)
    for (int k = 0; k < 4; k++) {
        scales[k] = block[k] == 0x7F ? 0 : td_small_float(block[k] & 0x7Fu, 3, 8);
        td_unpack_levels(codes + 16 * k, block + 4 + 8 * k, 8, td_levels_fp4);
    }
}
