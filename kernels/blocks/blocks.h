/* An unpacker for every row of TD_BLOCK_TYPES. */
#pragma once

#include "kernels/blocks/grid_quants.h"
#include "kernels/blocks/k_quants.h"
#include "kernels/blocks/linear.h"
#include "kernels/blocks/low_bit.h"
#include "kernels/blocks/nonlinear.h"
