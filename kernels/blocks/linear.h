/* ggml's blocks of 32 elements with one f16 scale. */
#pragma once

#include "kernels/blocks/unpack.h"

TD_INLINE void td_add_fifth_bits(int8_t *restrict codes, const uint8_t *restrict src)
{
    td_add_bits(codes, src, 0, 16);
    td_add_bits(codes + 16, src, 2, 16);
}

/* f16 scale, 16 bytes of nibbles */
TD_UNPACKER(q4_0)
{
    scales[0] = td_leading_f16(block, 0);
    td_unpack_nibbles(codes, block + 2, 16, 8);
}

/* f16 scale, f16 minimum, 16 bytes of nibbles */
TD_UNPACKER(q4_1)
{
    scales[0] = td_leading_f16(block, 0);
    offsets[0] = -td_leading_f16(block, 1);
    td_unpack_nibbles(codes, block + 4, 16, 0);
}

/* f16 scale, 32 fifth bits, 16 bytes of nibbles */
TD_UNPACKER(q5_0)
{
    scales[0] = td_leading_f16(block, 0);
    td_unpack_nibbles(codes, block + 6, 16, 16);
    td_add_fifth_bits(codes, block + 2);
}

/* f16 scale, f16 minimum, 32 fifth bits, 16 bytes of nibbles */
TD_UNPACKER(q5_1)
{
    scales[0] = td_leading_f16(block, 0);
    offsets[0] = -td_leading_f16(block, 1);
    td_unpack_nibbles(codes, block + 8, 16, 0);
    td_add_fifth_bits(codes, block + 4);
}

/* f16 scale, 32 codes */
TD_UNPACKER(q8_0)
{
    scales[0] = td_leading_f16(block, 0);
    memcpy(codes, block + 2, 16);
    memcpy(codes + 16, block + 18, 16);
}

/* f16 scale, f16 sum (unused), 32 codes */
TD_UNPACKER(q8_1)
{
    scales[0] = td_leading_f16(block, 0);
    memcpy(codes, block + 4, 16);
    memcpy(codes + 16, block + 20, 16);
}
