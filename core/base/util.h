/* Small arithmetic that C lacks. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define TD_COUNT(array) (sizeof(array) / sizeof((array)[0]))
/* For looking at eight bytes at once. */
#define TD_EIGHT_OF(value) (UINT64_C(0x0101010101010101) * (value))

static inline uint64_t td_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t td_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t td_ceil_div(uint64_t a, uint64_t b)
{
    return a / b + (a % b != 0);
}

/* Sizes stay within INT64_MAX, so that they fit off_t and JSON. These return false past it. */
static inline bool td_add_size(uint64_t *sum, uint64_t a, uint64_t b)
{
    return !__builtin_add_overflow(a, b, sum) && *sum <= INT64_MAX;
}

static inline bool td_mul_size(uint64_t *product, uint64_t a, uint64_t b)
{
    return !__builtin_mul_overflow(a, b, product) && *product <= INT64_MAX;
}

static inline uint64_t td_shape_elements(const uint64_t *shape, size_t ndim)
{
    uint64_t elements = 1;
    for (size_t axis = 0; axis < ndim; axis++)
        elements *= shape[axis];
    return elements;
}

static inline bool td_shapes_equal(const uint64_t *a, size_t a_ndim, const uint64_t *b,
                                   size_t b_ndim)
{
    return a_ndim == b_ndim && (!a_ndim || memcmp(a, b, a_ndim * sizeof *a) == 0);
}
