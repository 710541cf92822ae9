/* Plain C, with whatever vectors every CPU of the architecture has. */
#include "kernels/quant/loops.h"

const td_scaled_kernels *td_scaled_kernels_for(td_isa isa)
{
    static const td_scaled_kernels plain = {nibbles,  nibble_of_words, scale,    scale_indexed,
                                            multiply, divide,          transpose};
#if defined(__x86_64__)
    if (isa == TD_ISA_AVX2 || isa == TD_ISA_AVX512)
        return &td_scaled_avx2;
#endif
    (void)isa;
    return &plain;
}
