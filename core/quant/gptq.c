/* GPTQ and AWQ. They share their tensors' names, and both store the transpose of the weight. */
#include <strings.h>

#include "core/base/util.h"
#include "core/quant/neighbours.h"

/* The setting `key`, or `old_key` if that is absent. */
static int64_t either_number(const json_t *settings, const char *key, const char *old_key)
{
    return td_quant_number(settings, json_object_get(settings, key) ? key : old_key);
}

static td_status describe_planes(td_layer *layer, uint64_t outputs, uint64_t inputs, unsigned bits,
                                 td_error *err)
{
    td_weight *weight = &layer->weight;
    int64_t group = either_number(layer->config->settings, "group_size", "q_group_size");
    if (group < 1 && group != -1)
        return td_refuse(err, "the configuration has no usable group_size");
    uint64_t span = group == -1 ? TD_WHOLE : (uint64_t)group;

    const td_tensor *scales, *zeros;
    TD_TRY(td_layer_require(&scales, layer, "scales", err));
    TD_TRY(td_layer_require(&zeros, layer, "qzeros", err));
    TD_TRY(td_expect_float(scales, err));
    TD_TRY(td_expect(zeros, TD_I32, 2, err));
    td_set_plane(weight, TD_PLANE_SCALES, scales, 1, span);
    td_set_fields(weight, TD_PLANE_ZEROS, zeros, bits, span);
    weight->layout.scales.transposed = weight->layout.zeros.transposed = true;
    td_set_fields(weight, TD_PLANE_CODES, layer->stored, bits, 1);
    weight->layout.codes.words_transposed = true;

    uint64_t elements;
    if (!td_mul_size(&elements, outputs, inputs) || !elements || elements > TD_MAX_ELEMENTS)
        return td_refuse(err, "its shape is empty or impossibly large");
    layer->shape[0] = weight->layout.rows = weight->layout.matrix_rows = outputs;
    layer->shape[1] = weight->layout.columns = inputs;
    layer->ndim = 2;
    layer->is_renamed = true;
    return TD_OK;
}

/* Whether GPTQModel wrote the file, with zero points that may be 0. */
static bool may_borrow_zeros(const json_t *settings)
{
    const json_t *writer = json_object_get(json_object_get(settings, "meta"), "quantizer");
    const char *name =
        json_string_value(json_is_array(writer) ? json_array_get(writer, 0) : writer);
    bool may_be_asymmetric = json_is_false(json_object_get(settings, "sym")) ||
                             td_quant_is_set(json_object_get(settings, "dynamic"));
    return name && td_starts_with(name, "gptqmodel") && may_be_asymmetric;
}

static td_status describe_gptq(td_layer *layer, td_error *err)
{
    const json_t *settings = layer->config->settings;
    const char *other = td_quant_text(settings, "format", NULL);
    const char *format = td_quant_text(settings, "checkpoint_format", other ? other : "gptq");
    if (other && strcasecmp(other, format) != 0)
        return td_refuse(err, "the configuration says both '%.40s' and '%.40s'", format, other);
    if (json_is_true(json_object_get(settings, "is_marlin_format")))
        format = "marlin";
    bool is_v2 = strcasecmp(format, "gptq_v2") == 0;
    if (!is_v2 && strcasecmp(format, "gptq") != 0)
        return td_refuse(err, "GPTQ's format '%.40s' is not gptq or gptq_v2", format);

    int64_t bits = td_quant_number(settings, "bits");
    if (bits != 2 && bits != 3 && bits != 4 && bits != 8)
        return td_refuse(err, "GPTQ's bits is not 2, 3, 4 or 8");
    const uint64_t *shape = layer->stored->shape;
    if (shape[0] * 32 % (uint64_t)bits)
        return td_refuse(err, "its columns do not hold a whole number of %d-bit codes", (int)bits);
    TD_TRY(describe_planes(layer, shape[1], shape[0] * 32 / (uint64_t)bits, (unsigned)bits, err));

    td_weight *weight = &layer->weight;
    weight->scheme = is_v2 ? "gptq_v2" : "gptq";
    weight->layout.zero_offset = is_v2 ? 0 : 1;
    weight->may_borrow_zeros = !is_v2 && may_borrow_zeros(settings);
    const td_tensor *index = td_layer_optional(layer, "g_idx");
    if (index) {
        td_set_plane(weight, TD_PLANE_GROUP_INDEX, index, TD_WHOLE, 1);
        return td_expect(index, TD_I32, 1, err);
    }
    if (json_is_true(json_object_get(settings, "desc_act")) &&
        weight->layout.scales.column_span < weight->layout.columns)
        return td_refuse(err, "desc_act reorders its groups, and it has no g_idx");
    return TD_OK;
}

static td_status describe_awq(td_layer *layer, td_error *err)
{
    static const char *const layout_keys[] = {"version", "format", "checkpoint_format"};
    const json_t *settings = layer->config->settings;
    for (size_t i = 0; i < TD_COUNT(layout_keys); i++) {
        const char *layout = td_quant_text(settings, layout_keys[i], "gemm");
        if (strcasecmp(layout, "gemm") != 0)
            return td_refuse(err, "AWQ's %s '%.40s' is not gemm", layout_keys[i], layout);
    }
    if (strcasecmp(td_quant_text(settings, "backend", ""), "llm-awq") == 0)
        return td_refuse(err, "AWQ's backend llm-awq has a layout of its own");
    if (either_number(settings, "bits", "w_bit") != 4)
        return td_refuse(err, "AWQ's bits is not 4");
    if (json_is_false(json_object_get(settings, "zero_point")))
        return td_refuse(err, "AWQ without zero_point is a layout that tensord does not know");
    TD_TRY(describe_planes(layer, layer->stored->shape[1] * 8, layer->stored->shape[0], 4, err));

    td_weight *weight = &layer->weight;
    weight->scheme = "awq";
    weight->layout.zeros.packing = TD_PACK_AWQ;
    weight->layout.codes.packing = TD_PACK_AWQ_ROWS;
    weight->layout.codes.bits = 32;
    weight->layout.codes.row_span = 8;

    /* Dividing the columns instead of the input gives a weight that a plain model can use. */
    const td_tensor *divisors = td_layer_apply(layer, td_input_divisors(layer));
    if (!divisors)
        return TD_OK;
    td_set_plane(weight, TD_PLANE_OUTER, divisors, TD_WHOLE, 1);
    weight->layout.last_step = TD_LAST_DIVIDE;
    return td_expect_float(divisors, err);
}

td_status td_describe_gptq_or_awq(td_layer *layer, td_error *err)
{
    bool is_gptq = td_method_is(layer, "gptq");
    if (!is_gptq && !td_method_is(layer, "awq"))
        return td_refuse_method(layer, "gptq or awq", err);
    TD_TRY(td_expect(layer->stored, TD_I32, 2, err));
    if (layer->stored->ndim > 2)
        return td_refuse(err, "it has more than two axes");
    return is_gptq ? describe_gptq(layer, err) : describe_awq(layer, err);
}
