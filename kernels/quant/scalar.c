/* Plain C, with whatever vectors every CPU of the architecture has. */
#include "kernels/quant/loops.h"

const td_quant_loops td_quant_loops_c = {nibbles,  nibble_of_words, scale,    scale_indexed,
                                         multiply, divide,          transpose};
