/* What the schemes share. A scheme's function looks at one stored tensor, its neighbours and the
 * settings. It either fills in layer->weight, or refuses with TD_NEEDS_SCALES and a reason that can
 * follow "it cannot be decoded: ". A companion is a tensor, other than the codes, that a weight
 * needs. */
#pragma once

#include <inttypes.h>

#include "core/quant/config.h"
#include "core/quant/weight.h"

#define td_refuse(err, ...) td_fail(err, TD_NEEDS_SCALES, __VA_ARGS__)

typedef struct td_layer {
    const td_model *model;
    const td_quant_config *config;
    const td_buffer *loose_scales; /* as td_find_loose_scales gives them */
    td_open_files *files;

    const td_tensor *stored;
    td_text stem;          /* its name without the scheme's ending, such as "mlp.up_proj." */
    const td_tensor *clue; /* the companion that it was recognised by */
    td_weight weight;
    uint64_t shape[TD_MAX_RANK];
    size_t ndim;
    bool is_renamed; /* the weight is served as its stem + "weight" */
} td_layer;

typedef td_status td_scheme_fn(td_layer *layer, td_error *err);

td_scheme_fn td_describe_scaled, td_describe_gptq_or_awq, td_describe_compressed,
    td_describe_bitsandbytes_4bit, td_describe_bitsandbytes_8bit, td_describe_gpt_oss,
    td_describe_modelopt_nvfp4, td_describe_comfy, td_describe_old_comfy, td_describe_mlx,
    td_describe_gguf_scale;

/* ---- Companions ---- */

/* The tensor whose name is the stem and then the ending, or NULL. */
const td_tensor *td_tensor_named(const td_model *model, td_text stem, const char *ending);
/* These three add a tensor to the weight's companions. The first two return it, or NULL if there is
 * none; the third refuses the weight then. */
const td_tensor *td_layer_apply(td_layer *layer, const td_tensor *companion);
const td_tensor *td_layer_optional(td_layer *layer, const char *ending);
td_status td_layer_require(const td_tensor **tensor, td_layer *layer, const char *ending,
                           td_error *err);
/* Reads all of a small tensor. */
td_status td_layer_read(void *dst, size_t room, td_layer *layer, const td_tensor *tensor,
                        td_error *err);
td_status td_layer_read_json(json_t **object, td_layer *layer, const td_tensor *tensor,
                             td_error *err);

/* ---- Settings ---- */

bool td_method_is(const td_layer *layer, const char *method);
/* Refuses a weight that only `needed` would explain, and says what the configuration has. */
td_status td_refuse_method(const td_layer *layer, const char *needed, td_error *err);
/* The settings that `object` has for one layer. Their key is the stem without its last dot. */
json_t *td_layer_entry(const json_t *object, td_text stem);

/* ---- Geometry ---- */

td_status td_expect(const td_tensor *tensor, td_dtype dtype, size_t min_ndim, td_error *err);
/* Refuses a tensor that is not F32, F16 or BF16. */
td_status td_expect_float(const td_tensor *tensor, td_error *err);
/* The weight has the first `axes` axes of the stored tensor, and then one of this size. */
td_status td_layer_shape(td_layer *layer, size_t axes, uint64_t columns, td_error *err);
/* Makes the tensor a plane whose cells are its own elements. */
void td_set_plane(td_weight *weight, td_plane_id id, const td_tensor *tensor, uint64_t row_span,
                  uint64_t column_span);
/* Makes it a plane whose cells are unsigned numbers of `bits` bits, each within one row. */
void td_set_fields(td_weight *weight, td_plane_id id, const td_tensor *tensor, unsigned bits,
                   uint64_t column_span);
/* Sets each plane's line_bytes, and refuses a tensor whose size does not match the layout. */
td_status td_layer_fit(td_layer *layer, td_error *err);

/* ---- Parts of schemes that others build on ---- */

/* Codes of one byte each. The settings, or else the shape of `scales`, give the spans. */
td_status td_describe_bytes(td_layer *layer, td_dtype codes, const td_tensor *scales,
                            td_error *err);
/* FP8 codes, with an E8M0 scale for each 32. */
td_status td_describe_mxfp8(td_layer *layer, const td_tensor *scales, td_error *err);
/* E2M1 codes in bytes, with a one-byte scale of this type for each `group`. */
td_status td_describe_fp4(td_layer *layer, const td_tensor *scales, td_dtype scale_type,
                          uint64_t group, td_error *err);
/* The same, with E4M3 scales and one more for the whole tensor. */
td_status td_describe_nvfp4(td_layer *layer, const char *global, td_last_step last_step,
                            td_error *err);
bool td_is_fp8(td_dtype dtype);
/* What ComfyUI's metadata says of the layer, or NULL. */
json_t *td_comfy_entry(const td_layer *layer);
