/* The constructors of the kinds of array. Each is in the file of its name. */
#pragma once

#include "core/array/array.h"
#include "core/array/walk.h"
#include "core/model/model.h"
#include "core/quant/weight.h"

/* ---- stored.c. The model must outlive the array; see td_model_hold. ---- */

/* The tensor in its own dtype, little-endian and in row-major order however it is stored. If only
 * its importer knows the dtype, these are the file's bytes, as TD_DTYPE_UNKNOWN. */
const td_array *td_stored(td_arena *arena, const td_model *model, const td_tensor *tensor);
/* The values of a TD_TENSOR_PACKED tensor as F32, from its importer. */
const td_array *td_stored_values(td_arena *arena, const td_model *model, const td_tensor *tensor);
/* A run of one of the model's files, as U8. */
const td_array *td_stored_bytes(td_arena *arena, const td_model *model, td_extent extent,
                                uint64_t length);

/* Opens each file that the array reads, so that td_open_files_check covers it. The files of
 * pieces are too many to hold open, so those are checked at once. */
td_status td_stored_open_files(td_open_files *files, const td_array *array, td_error *err);

/* ---- assemble.c ---- */

/* A tensor that has a tiling. td_stored calls this. */
const td_array *td_assemble(td_arena *arena, const td_model *model, const td_tensor *tensor);
bool td_is_assembled(const td_array *array);
/* Checks the files under the elements from `first` to the end of the reach, without opening them.
 */
td_status td_assemble_verify(const td_array *array, uint64_t first, td_reach reach, td_error *err);

/* ---- gather.c ---- */

/* The input's blocks in the order of a simplified walk, with a new shape. It borrows the walk's
 * lists and the shape. */
const td_array *td_gather(td_arena *arena, const td_array *input, const td_walk *walk,
                          const uint64_t *shape, size_t ndim);
/* The input's elements as NumPy's as_strided gives them, with strides in elements. The input's
 * blocks must be single elements. */
const td_array *td_gather_strided(td_arena *arena, const td_array *input, const uint64_t *strides,
                                  const uint64_t *shape, size_t ndim);
/* The strides that td_gather_strided made this array with; or NULL. */
const uint64_t *td_gather_strides(const td_array *array);
/* Whether the array is a gather that is not empty. If so, gives the part of its input that it
 * reads.
 */
bool td_gather_bounds(uint64_t *first, td_reach *reach, const td_array *array);

/* ---- convert.c ---- */

/* The input as another dtype, for which td_can_convert must hold. */
const td_array *td_convert(const td_context *context, const td_array *input, td_dtype dtype);

static inline const td_array *td_as_f32(const td_context *context, const td_array *input)
{
    return td_convert(context, input, TD_F32);
}

/* ---- dequantize.c ---- */

/* A quantized weight's values as F32. It must pass td_weight_check before it is read. */
const td_array *td_dequantize(td_arena *arena, const td_model *model, const td_weight *weight);

/* ---- slice.c ---- */

/* A range for each of the array's axes, which takes all of it. */
td_axis_range *td_whole_ranges(td_arena *arena, const td_array *array);
/* A part of the input, with as many axes. It is F32 if the ranges cut through blocks. */
const td_array *td_slice(const td_context *context, const td_array *input,
                         const td_axis_range *ranges);
/* The same for one range of one axis. */
const td_array *td_slice_axis(const td_context *context, const td_array *input, size_t axis,
                              td_axis_range range);
/* The input's elements, which must be its blocks, with a copy of another shape. */
const td_array *td_reshape(td_arena *arena, const td_array *input, const uint64_t *shape,
                           size_t ndim);

/* ---- patched.c. These are F32, and no input may be empty or hold what F32 cannot. ---- */

enum { TD_MAX_LORA_RANK = 1 << 16 };

/* base + scale * up * down, as kernels/lora/reference.h defines it. The shapes are
 *
 *   base [rows, columns...]       up [rows, rank]       down [rank, columns...]
 *
 * or, for a stack of matrices, each of these after one more axis. */
const td_array *td_add_product(const td_context *context, const td_array *base, const td_array *up,
                               const td_array *down, float scale);
/* base + scale * difference, which have one shape. */
const td_array *td_add_difference(const td_context *context, const td_array *base,
                                  const td_array *difference, float scale);
/* It borrows the shape. */
const td_array *td_zeros(td_arena *arena, const uint64_t *shape, size_t ndim);

/* ---- renormed.c ---- */

/* DoRA: each index of `axis` is scaled so that its values have the norm that `magnitudes` gives. */
const td_array *td_renorm(const td_context *context, const td_array *input,
                          const td_array *magnitudes, size_t axis);

/* ---- overlay.c ---- */

/* `count` rows of the base, from `row` on, come from those of the other array from `source` on. */
typedef struct td_row_run {
    uint64_t row, source, count;
} td_row_run;

/* The base as F32, with some rows replaced. It copies the runs, which are in order and apart. */
const td_array *td_overlay(const td_context *context, const td_array *base, const td_array *other,
                           const td_row_run *runs, size_t run_count);
