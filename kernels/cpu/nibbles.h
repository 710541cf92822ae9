/* The types whose codes are nibbles. A group of them can have only 16 values, so an instruction
 * set that can choose among 16 may scale and narrow those once, and not unpack the codes. */
#pragma once

#include "kernels/blocks/blocks.h"

static const int8_t plain_levels[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
static const int8_t centred_levels[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};

/* Types with groups of 32 whose blocks end in nibbles, laid out as by td_unpack_nibbles. */
static const struct {
    size_t width;
    const int8_t *levels;
} nibble_types[TD_DTYPE_COUNT] = {
    [TD_Q4_0] = {16, centred_levels},  [TD_Q4_1] = {16, plain_levels},
    [TD_Q4_K] = {32, plain_levels},    [TD_IQ4_NL] = {16, td_levels_iq4},
    [TD_IQ4_XS] = {16, td_levels_iq4}, [TD_MXFP4] = {16, td_levels_fp4},
};
