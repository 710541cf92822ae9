/* An unpacker for every row of TD_BLOCK_TYPES. */
#pragma once

#include "kernels/blocks/k_quants.h"
#include "kernels/blocks/linear.h"
