/* td_quant_loops in plain C, which each instruction set's file compiles for itself. */
#pragma once

#include "kernels/isa.h"
#include "kernels/number.h"

static inline float nibble_value(uint32_t code, const float *table)
{
    return table ? table[code] : (float)code;
}

static void nibbles(float *restrict dst, const uint8_t *restrict src, size_t bytes,
                    const float *restrict table, bool high_first)
{
    for (size_t i = 0; i < bytes; i++) {
        dst[2 * i + high_first] = nibble_value(src[i] & 15, table);
        dst[2 * i + !high_first] = nibble_value(src[i] >> 4, table);
    }
}

static void nibble_of_words(float *restrict dst, const uint8_t *restrict src, size_t words,
                            unsigned shift)
{
    TD_UNROLL(4)
    for (size_t i = 0; i < words; i++)
        dst[i] = (float)(int32_t)(td_load_u32(src + 4 * i) >> shift & 15);
}

static void scale(float *restrict values, size_t count, const td_groups *groups, size_t head,
                  size_t span)
{
    for (size_t g = 0, run = head; count; g++, values += run, count -= run, run = span) {
        float factor = groups->scales[g], zero = groups->zeros[g];
        run = run < count ? run : count;
        if (groups->biases) { /* adding a zero instead would lose negative zeros */
            float bias = groups->biases[g];
            for (size_t i = 0; i < run; i++)
                values[i] = (values[i] - zero) * factor + bias;
        } else {
            TD_UNROLL(4)
            for (size_t i = 0; i < run; i++)
                values[i] = (values[i] - zero) * factor;
        }
    }
}

static void scale_indexed(float *restrict values, size_t count, const td_groups *groups,
                          const uint8_t *restrict index)
{
    const float *restrict scales = groups->scales, *restrict zeros = groups->zeros;
    for (size_t i = 0; i < count; i++) {
        uint32_t g = td_load_u32(index + 4 * i);
        values[i] = (values[i] - zeros[g]) * scales[g];
    }
}

static void multiply(float *values, size_t count, float factor)
{
    for (size_t i = 0; i < count; i++)
        values[i] *= factor;
}

static void divide(float *values, size_t count, float divisor)
{
    for (size_t i = 0; i < count; i++)
        values[i] /= divisor;
}

static void transpose(uint8_t *restrict dst, size_t dst_pitch, const uint8_t *restrict src,
                      size_t src_pitch, size_t rows, size_t columns)
{
    for (size_t c = 0; c < columns; c++)
        for (size_t r = 0; r < rows; r++)
            memcpy(dst + c * dst_pitch + 4 * r, src + r * src_pitch + 4 * c, 4);
}

enum { TABLE_BYTES = 16 * 2 };
