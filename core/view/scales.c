#include "core/view/scales.h"

#include "core/base/util.h"
#include "core/formats/limits.h"

/* A tensor whose name ends in `ending` is quantized if, with that ending swapped for `companion`,
 * the name is another tensor's. An ending must be a whole word. */
static const struct {
    const char *ending, *companion;
    bool any_dtype; /* else only types too narrow to hold the real values */
} rules[] = {
    {"", "_scale", false}, /* compressed-tensors, ModelOpt, ComfyUI */
    {"", "_scale_inv", false},
    {"", "_scale_2", false},
    {"", "_scales", false},
    {"", ".scale", false}, /* Ollama */
    {"", ".scales", false},
    {"", ".absmax", true}, /* bitsandbytes may label its bytes as floats */
    {"", ".quant_map", true},
    {"weight", "scale_weight", false}, /* ComfyUI */
    {"weight", "comfy_quant", false},
    {"weight", "scale", false},  /* DeepSeek's own files */
    {"weight", "scales", false}, /* MLX */
    {"weight", "weight_scaler", false},
    {"weight", "SCB", false}, /* bitsandbytes, 8 bits */
    {"wq", "scales", false},
    {"W_q", "scale", true},       /* HQQ */
    {"qweight", "scales", false}, /* GPTQ, AWQ */
    {"qweight", "qzeros", false},
    {"qweight", "wscales", false},
    {"weight_packed", "weight_scale", false},
    {"weight_packed", "weight_shape", false},
    {"blocks", "scales", false},   /* gpt-oss */
    {"data", "scale", false},      /* quanto */
    {"qdata", "scale", false},     /* torchao */
    {"quantized", "scale", false}, /* ONNX Runtime */
    {"Q4", "scales", false},
};

static bool is_narrow(const td_tensor *tensor)
{
    const td_dtype_info *type = &td_dtypes[tensor->dtype];
    if (type->type_class == TD_CLASS_FLOAT)
        return type->block_bytes <= type->block_elements;
    return (type->type_class == TD_CLASS_SIGNED || type->type_class == TD_CLASS_UNSIGNED) &&
           type->block_bytes <= 4;
}

static bool ends_in_word(td_text name, td_text word)
{
    if (word.length > name.length)
        return false;
    const char *start = name.data + name.length - word.length;
    return memcmp(start, word.data, word.length) == 0 &&
           (!word.length || start == name.data || start[-1] == '.' || start[-1] == '_');
}

td_status td_check_self_contained(const td_model *model, const td_tensor *tensor, td_error *err)
{
    char sought[TD_MAX_NAME_BYTES + 32];
    td_text name = td_tensor_name(tensor);
    bool narrow = is_narrow(tensor);
    for (size_t i = 0; i < TD_COUNT(rules) && name.length <= TD_MAX_NAME_BYTES; i++) {
        td_text ending = td_text_of(rules[i].ending), companion = td_text_of(rules[i].companion);
        if ((!narrow && !rules[i].any_dtype) || !ends_in_word(name, ending))
            continue;
        size_t stem = name.length - ending.length;
        memcpy(sought, name.data, stem);
        memcpy(sought + stem, companion.data, companion.length);
        const td_tensor *scales =
            td_model_tensor(model, (td_text){sought, stem + companion.length});
        if (scales)
            return td_fail(err, TD_NEEDS_SCALES,
                           "its real values need '%.200s', and tensord does not apply another "
                           "tensor's scales; fetch both without dtype= and combine them",
                           scales->name);
    }
    if (tensor->flags & TD_TENSOR_NEEDS_SCALES)
        return td_fail(err, TD_NEEDS_SCALES,
                       "it is quantized, and tensord does not apply the scales that the model "
                       "pairs it with; fetch them and it without dtype= and combine them");
    /* These names mean packed integers even when the companions lie in a file that is not here. */
    if (narrow && (ends_in_word(name, td_text_of("qweight")) ||
                   ends_in_word(name, td_text_of("weight_packed"))))
        return td_fail(err, TD_NEEDS_SCALES,
                       "it holds packed integers whose scales are not in this model; fetch it "
                       "without dtype=");
    return TD_OK;
}
