/* The vector kernels, written once. An instruction set's file includes lanes.h, defines these
 * primitives, none of which may assume alignment, and then includes this file:
 *
 *   load_codes        LANES int8, widened
 *   load_high_bytes   STEP bytes, each as the top of a 16-bit lane
 *   load_bf16         LANES bf16, widened
 *   load_f16          LANES f16, widened
 *   widen_f16         the same for a register of STEP
 *   with_one_nan      makes every NaN TD_NAN_F32
 *   store_f16         rounds LANES floats to nearest even
 *   high_halves       the top 16 bits of each lane of two registers, in order */
#pragma once

#include "kernels/cpu/vector_blocks.h"
#include "kernels/cpu/vector_plain.h"

static void use_vector_kernels(td_kernels *kernels, td_isa isa)
{
    kernels->isa = isa;
    VECTOR_TYPES(TD_USE_KERNELS)
    TD_BLOCK_TYPES(TD_USE_KERNELS)
}
