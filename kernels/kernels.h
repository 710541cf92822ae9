/* The dispatch table: every routine that has a version for some instruction set. All of them work
 * on buffers, and every set gives the bytes that plain C gives. */
#pragma once

#include "kernels/dtype.h"

TD_BEGIN_C

/* Each kind of array that computes hashes this. Raise it whenever a conversion's output changes. */
#define TD_CONVERTER_VERSION 1

typedef enum td_target {
    TD_TO_F32,
    TD_TO_F16,
    TD_TO_BF16,
    TD_TO_F64,
    TD_TO_I64,
    TD_TARGET_COUNT
} td_target;

#define TD_TARGET_BYTES(to) ((size_t)((to) == TD_TO_F32 ? 4 : (to) <= TD_TO_BF16 ? 2 : 8))

td_dtype td_target_dtype(td_target to);
/* TD_TARGET_COUNT when nothing converts to this type. */
td_target td_target_of(td_dtype dtype);

/* Whether a kernel exists. None does from a real type or U64 to I64: values would be lost. */
bool td_can_convert(td_dtype from, td_target to);

/* Converts whole blocks, at any alignment. Nothing outside dst and src is touched. */
typedef void td_convert_fn(uint8_t *restrict dst, const uint8_t *restrict src, size_t blocks);

enum { TD_MAX_INDEXED_GROUPS = 4096 };

/* One entry for each group of values. */
typedef struct td_groups {
    const float *scales, *zeros;
    const float *biases; /* or NULL */
    size_t count;
} td_groups;

/* For each group of 4-bit codes, the 16 two-byte values that they stand for. The first group has
 * `head` codes, and the rest `span`. */
typedef struct td_code_tables {
    const uint8_t *values;
    size_t head, span;
} td_code_tables;

enum { TD_LOOK_UP_STEP = 32 };

/* The steps that quant/decode.c is built from. Each works on a run of f32 that fits the L1 cache.
 * NaNs may differ between sets; the conversion that follows makes them alike. */
typedef struct td_quant_loops {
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
    /* As `nibbles` and `nibble_of_words`, but they write the final values. Each group's share of
     * the `count` values is a multiple of TD_LOOK_UP_STEP. */
    void (*look_up_nibbles)(uint8_t *restrict dst, const uint8_t *restrict src, size_t count,
                            const td_code_tables *tables, bool high_first);
    void (*look_up_words)(uint8_t *restrict dst, const uint8_t *restrict src, size_t count,
                          const td_code_tables *tables, unsigned shift);
} td_quant_loops;

/* reduce/reduce.h defines these. */
typedef struct td_extent_lanes td_extent_lanes;
typedef struct td_spread_lanes td_spread_lanes;
typedef struct td_pair_lanes td_pair_lanes;
typedef struct td_ruler td_ruler;
typedef struct td_pair_scales td_pair_scales;

/* Each adds to the lanes that it is given. A NaN or an infinity among the values makes a sum NaN or
 * infinite, which is how callers detect one. */
typedef struct td_reducers {
    void (*extent)(td_extent_lanes *lanes, const double *values, size_t count, double scale);
    /* Also writes each value's place, truncated. The places must fit an int32_t. */
    void (*spread)(td_spread_lanes *lanes, int32_t *places, const double *values, size_t count,
                   const td_ruler *ruler);
    void (*pair)(td_pair_lanes *lanes, const double *a, const double *b, size_t count,
                 const td_pair_scales *scales);
} td_reducers;

/* lora/reference.h defines the tile and the arithmetic. */
typedef struct td_lora_tile td_lora_tile;
typedef void td_lora_fn(const td_lora_tile *tile);

typedef enum td_isa { TD_ISA_SCALAR, TD_ISA_AVX2, TD_ISA_AVX512, TD_ISA_NEON, TD_ISA_COUNT } td_isa;

extern const char *const td_isa_names[TD_ISA_COUNT];

typedef struct td_kernels {
    td_isa isa;
    td_convert_fn *convert[TD_DTYPE_COUNT][TD_TARGET_COUNT]; /* NULL unless td_can_convert */
    td_quant_loops quant;
    td_reducers reduce;
    td_lora_fn *add_lora[TD_TO_BF16 + 1]; /* by the type of the tile's values */
} td_kernels;

/* The instruction sets that this build can use on this CPU, as a mask of 1 << td_isa. */
unsigned td_isa_available(void);
/* The mask of `cap` and the sets that it builds on. */
unsigned td_isa_up_to(td_isa cap);

/* Plain C fills every slot; each available set in the mask then replaces what it does faster. */
void td_kernels_init(td_kernels *kernels, unsigned isa_mask);

TD_END_C
