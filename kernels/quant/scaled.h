/* The steps from codes to real values, for weights whose scales lie in other tensors. Each works on
 * a run of f32 that fits the L1 cache. No two operations are fused, so all sets give the same bits,
 * but for NaNs, which the conversion that follows makes alike. */
#pragma once

#include "kernels/kernels.h"

enum { TD_MAX_INDEXED_GROUPS = 4096 };

/* One entry for each group of values. */
typedef struct td_groups {
    const float *scales, *zeros;
    const float *biases; /* or NULL */
    size_t count;
} td_groups;

typedef struct td_scaled_kernels {
    /* Two values a byte, looked up in a table of 16 or, given NULL, as numbers. */
    void (*nibbles)(float *restrict dst, const uint8_t *restrict src, size_t bytes,
                    const float *restrict table, bool high_first);
    /* The four bits at `shift` of each 32-bit word. */
    void (*nibble_of_words)(float *restrict dst, const uint8_t *restrict src, size_t words,
                            unsigned shift);
    /* value = (value - zero) * scale + bias. The first group has `head` values, the rest `span`. */
    void (*scale)(float *restrict values, size_t count, const td_groups *groups, size_t head,
                  size_t span);
    /* value = (value - zero) * scale, with each value's group in an array of u32. There are
     * at most TD_MAX_INDEXED_GROUPS. */
    void (*scale_indexed)(float *restrict values, size_t count, const td_groups *groups,
                          const uint8_t *restrict index);
    void (*multiply)(float *values, size_t count, float factor);
    void (*divide)(float *values, size_t count, float divisor);
    /* dst[c][r] = src[r][c], in 32-bit words. Pitches are in bytes. */
    void (*transpose)(uint8_t *restrict dst, size_t dst_pitch, const uint8_t *restrict src,
                      size_t src_pitch, size_t rows, size_t columns);
} td_scaled_kernels;

static inline float td_nibble_value(uint32_t code, const float *table)
{
    return table ? table[code] : (float)code;
}

const td_scaled_kernels *td_scaled_kernels_for(td_isa isa);
