/* ggml's blocks whose nibbles choose among 16 unevenly spaced values. */
#pragma once

#include "kernels/blocks/unpack.h"

TD_TABLE int8_t td_levels_iq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};

/* Twice the E2M1 values. Unlike a lone F4, and like ggml, these have no negative zero. */
TD_TABLE int8_t td_levels_fp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* 16 bytes give the levels of their low nibbles, then of their high ones. */
TD_INLINE void td_unpack_levels(int8_t *restrict codes, const uint8_t *restrict src,
                                const int8_t *restrict levels)
{
    td_unpack_nibbles(codes, src, 16, 0);
    td_look_up(codes, 16, levels);
    td_look_up(codes + 16, 16, levels);
}

/* f16 scale, 16 bytes of nibbles */
TD_UNPACKER(iq4_nl)
{
    scales[0] = td_leading_f16(block, 0);
    td_unpack_levels(codes, block + 2, td_levels_iq4);
}

/* f16 scale, the top bit pairs and then the low nibbles of 8 six-bit scales, 128 bytes of nibbles
 */
TD_UNPACKER(iq4_xs)
{
    uint32_t top = td_load_u16(block + 2); /* each bit pair goes into a nibble of its own */
    top = (top | top << 8) & 0x00FF00FFu;
    top = (top | top << 4) & 0x0F0F0F0Fu;
    top = (top | top << 2) & 0x33333333u;
    uint64_t factors = td_spread_nibbles(td_load_u32(block + 4)) | td_spread_nibbles(top) << 4;
    td_scale_by(scales, td_leading_f16(block, 0), td_unbias(factors, 32));
    TD_UNROLL(8)
    for (int g = 0; g < 8; g++)
        td_unpack_levels(codes + 32 * g, block + 8 + 16 * g, td_levels_iq4);
}

/* E8M0 scale, 16 bytes of nibbles. To ggml 255 is an exponent like any other, not a NaN. */
TD_UNPACKER(mxfp4)
{
    uint32_t exponent = block[0];
    scales[0] = td_float_of(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
    td_unpack_levels(codes, block + 1, td_levels_fp4);
}

/* 4 unsigned E4M3 scales, 32 bytes of nibbles. To ggml 0x7F is zero, and 0xFF a number. */
TD_UNPACKER(nvfp4)
{
    /* Moved under an f16's exponent, which is biased by 15 where these are by 7, and halved. */
    uint64_t halves = 0;
    TD_UNROLL(4)
    for (int k = 0; k < 4; k++)
        halves |= (uint64_t)(block[k] == 0x7F ? 0 : block[k] & 0x7F) << (16 * k + 7);
    TD_UNROLL(4)
    for (int k = 0; k < 4; k++)
        scales[k] = td_leading_f16((const uint8_t *)&halves, k) * 0x1p7f;

    /* Runs are 8 bytes here, so of two unpacked together the middle quarters change places. */
    TD_UNROLL(2)
    for (int half = 0; half < 2; half++) {
        int8_t levels[32];
        td_unpack_levels(levels, block + 4 + 16 * half, td_levels_fp4);
        TD_UNROLL(4)
        for (int quarter = 0; quarter < 4; quarter++)
            memcpy(codes + 32 * half + 8 * quarter, levels + 16 * (quarter % 2) + 8 * (quarter / 2),
                   8);
    }
}
