/* ggml's blocks of 32 elements with one f16 scale. */
#pragma once

#include "kernels/blocks/unpack.h"

/* Adds 16 to code i where bit i of the four bytes is set. */
TD_INLINE void td_add_fifth_bits(int8_t *restrict codes, const uint8_t *restrict src)
{
    uint64_t spread[4];
    uint8_t bits[32];
    TD_UNROLL(4)
    for (int i = 0; i < 4; i++)
        spread[i] = src[i] * 0x0101010101010101u & 0x8040201008040201u;
    memcpy(bits, spread, sizeof bits);
    for (int i = 0; i < 32; i++)
        codes[i] = (int8_t)(codes[i] + (bits[i] ? 16 : 0));
}

/* f16 scale, 16 bytes of nibbles */
TD_UNPACKER(q4_0)
{
    scales[0] = td_load_f16(block);
    td_unpack_nibbles(codes, block + 2, 16, 8);
}

/* f16 scale, f16 minimum, 16 bytes of nibbles */
TD_UNPACKER(q4_1)
{
    scales[0] = td_load_f16(block);
    offsets[0] = -td_load_f16(block + 2);
    td_unpack_nibbles(codes, block + 4, 16, 0);
}

/* f16 scale, 32 fifth bits, 16 bytes of nibbles */
TD_UNPACKER(q5_0)
{
    scales[0] = td_load_f16(block);
    td_unpack_nibbles(codes, block + 6, 16, 16);
    td_add_fifth_bits(codes, block + 2);
}

/* f16 scale, f16 minimum, 32 fifth bits, 16 bytes of nibbles */
TD_UNPACKER(q5_1)
{
    scales[0] = td_load_f16(block);
    offsets[0] = -td_load_f16(block + 2);
    td_unpack_nibbles(codes, block + 8, 16, 0);
    td_add_fifth_bits(codes, block + 4);
}

/* f16 scale, 32 codes */
TD_UNPACKER(q8_0)
{
    scales[0] = td_load_f16(block);
    memcpy(codes, block + 2, 32);
}

/* f16 scale, f16 sum (unused), 32 codes */
TD_UNPACKER(q8_1)
{
    scales[0] = td_load_f16(block);
    memcpy(codes, block + 4, 32);
}
