#include "core/form/delta.h"

#include <inttypes.h>
#include <math.h>

/* ---- Which tensors it has ---- */

static td_status fail_left_over(const td_tensor *tensor, const char *why, td_error *err)
{
    return td_fail(err, TD_CANNOT_MERGE, "the tensor '%.200s' would be left over: %s", tensor->name,
                   why);
}

static td_status check_form(const td_delta *delta, td_error *err)
{
    static const char lacks_pair[] = "it needs both factors of a LoRA";
    static const struct {
        td_ending ending, other;
        bool needs_other;
        const char *why;
    } rules[] = {
        {TD_ENDING_DOWN, TD_ENDING_UP, true, lacks_pair},
        {TD_ENDING_UP, TD_ENDING_DOWN, true, lacks_pair},
        {TD_ENDING_MID, TD_ENDING_UP, true, lacks_pair},
        {TD_ENDING_UP_BIAS, TD_ENDING_UP, true, lacks_pair},
        {TD_ENDING_EMBEDDING_DOWN, TD_ENDING_EMBEDDING_UP, true, lacks_pair},
        {TD_ENDING_EMBEDDING_UP, TD_ENDING_EMBEDDING_DOWN, true, lacks_pair},
        {TD_ENDING_ALPHA, TD_ENDING_UP, true, lacks_pair},
        {TD_ENDING_DORA_SCALE, TD_ENDING_UP, true, lacks_pair},
        {TD_ENDING_EMBEDDING_UP, TD_ENDING_UP, false, "the module has other factors too"},
        {TD_ENDING_DIFF, TD_ENDING_UP, false, "the module has factors too"},
        {TD_ENDING_DIFF, TD_ENDING_EMBEDDING_UP, false, "the module has factors too"},
        {TD_ENDING_DORA_SCALE, TD_ENDING_MAGNITUDE, false, "the module has other magnitudes too"},
        {TD_ENDING_DIFF_BIAS, TD_ENDING_UP_BIAS, false, "the module has another bias too"},
        {TD_ENDING_UP_BIAS, TD_ENDING_MAGNITUDE, false, "DoRA has no bias"},
        {TD_ENDING_UP_BIAS, TD_ENDING_DORA_SCALE, false, "DoRA has no bias"},
    };
    const td_tensor *const *t = delta->tensors;
    for (size_t i = 0; i < TD_COUNT(rules); i++)
        if (t[rules[i].ending] && !t[rules[i].other] == rules[i].needs_other)
            return fail_left_over(t[rules[i].ending], rules[i].why, err);
    if (t[TD_ENDING_MAGNITUDE] && !t[TD_ENDING_UP] && !t[TD_ENDING_EMBEDDING_UP])
        return fail_left_over(t[TD_ENDING_MAGNITUDE], lacks_pair, err);
    return TD_OK;
}

td_status td_delta_read(td_delta *delta, const td_tensor *first, const td_tensor *end,
                        td_error *err)
{
    *delta = (td_delta){0};
    td_module *module = &delta->module;
    td_module_read(module, first, end);
    if (module->form && td_matches_any(module->form, "LoHa LoKr"))
        return td_fail(
            err, TD_CANNOT_MERGE,
            "it is a %s, and only LoRA, LoCon and DoRA are merged; merge it with LyCORIS",
            module->form);
    for (const td_tensor *tensor = first; tensor < first + module->tensors; tensor++) {
        td_ending ending = td_ending_of(&(td_text){0}, tensor);
        if (ending == TD_ENDING_OTHER)
            return fail_left_over(tensor, "its ending belongs to no form that is merged", err);
        if (delta->tensors[ending])
            return fail_left_over(tensor, "another tensor has the same meaning", err);
        if (!td_tensor_elements(tensor))
            return fail_left_over(tensor, "it is empty", err);
        delta->tensors[ending] = tensor;
    }
    if (!module->out) /* a bias alone shows which rows of a fused projection are meant */
        module->out = module->bias_length;
    return check_form(delta, err);
}

/* ---- Arrays ---- */

td_status td_adapter_values(const td_array **values, td_arena *arena, const td_adapter *adapter,
                            const td_tensor *tensor, td_error *err)
{
    if (!(tensor->flags & TD_TENSOR_PACKED) && !td_can_convert(tensor->dtype, TD_TO_F32))
        return td_fail(err, TD_CANNOT_MERGE, "'%.200s' is %s, which tensord cannot decode",
                       tensor->name, td_tensor_dtype_name(tensor));
    td_entry entry = td_entry_of(adapter->lora.model, tensor);
    return (*values = td_entry_values(arena, &entry)) ? TD_OK : td_fail_memory(err);
}

static const td_array *with_strides(td_arena *arena, const td_array *input, const uint64_t *shape,
                                    const uint64_t *strides, size_t ndim)
{
    shape = td_arena_copy(arena, shape, ndim * sizeof *shape);
    strides = td_arena_copy(arena, strides, ndim * sizeof *strides);
    return shape && strides ? td_gather_strided(arena, input, strides, shape, ndim) : NULL;
}

const td_array *td_swap_last_axes(td_arena *arena, const td_array *input)
{
    if (!input)
        return NULL;
    size_t last = input->ndim - 1u;
    const uint64_t *size = input->shape, *own = td_gather_strides(input);
    uint64_t shape[3] = {size[0]}, strides[3] = {own ? own[0] : size[last - 1] * size[last]};
    shape[last - 1] = size[last];
    shape[last] = size[last - 1];
    strides[last - 1] = own ? own[last] : 1;
    strides[last] = own ? own[last - 1] : size[last];
    return with_strides(arena, own ? input->inputs[0] : input, shape, strides, input->ndim);
}

/* Whether every axis but this one has a single index. */
static bool is_along(const td_array *array, size_t axis)
{
    return axis < array->ndim && array->shape[axis] == td_array_elements(array);
}

static bool is_matrix(const td_array *array)
{
    return array->ndim >= 2 && array->shape[0] * array->shape[1] == td_array_elements(array);
}

/* LoCon's mid [rank, rank, kernel...] goes into a `down` that has no kernel of its own. */
static const td_array *fold_mid(const td_context *context, const td_array *down,
                                const td_array *mid)
{
    td_arena *arena = context->arena;
    uint64_t rank = down->shape[0], in = down->shape[1];
    uint64_t *shape = td_arena_copy(arena, mid->shape, mid->ndim * sizeof *shape);
    if (!shape)
        return NULL;
    shape[1] = in;
    down = with_strides(arena, down, (uint64_t[]){rank, in, rank}, (uint64_t[]){0, 1, in}, 3);
    return td_add_product(context, td_zeros(arena, shape, mid->ndim), down, mid, 1);
}

static td_status fail_factors(td_error *err)
{
    return td_fail(err, TD_CANNOT_MERGE,
                   "its factors are not [out, rank] and [rank, in] with one rank, of at most %d",
                   TD_MAX_LORA_RANK);
}

static td_status load_factors(td_delta *delta, const td_context *context, const td_array *const *a,
                              uint64_t experts, td_error *err)
{
    td_arena *arena = context->arena;
    bool is_embedding = a[TD_ENDING_EMBEDDING_UP];
    const td_array *up = a[is_embedding ? TD_ENDING_EMBEDDING_UP : TD_ENDING_UP];
    const td_array *down = a[is_embedding ? TD_ENDING_EMBEDDING_DOWN : TD_ENDING_DOWN];
    const td_array *mid = a[TD_ENDING_MID];
    bool is_gguf =
        !is_embedding && td_ends_with(delta->tensors[TD_ENDING_UP]->name, ".weight.lora_b");
    if (is_gguf && up->ndim == 3 && down->ndim == 3 && !mid && !experts) {
        delta->is_stack = true;
    } else if (!is_matrix(up) || down->ndim < 2 ||
               ((is_embedding || experts) && (down->ndim > 2 || mid))) {
        return fail_factors(err);
    } else if (is_embedding || (is_gguf && td_text_is(delta->module.name, "token_embd"))) {
        if (up->ndim > 2 || down->ndim > 2 || mid)
            return fail_factors(err);
        const td_array *tokens = is_embedding ? td_swap_last_axes(arena, down) : down;
        down = td_swap_last_axes(arena, up);
        up = tokens;
    } else if (experts) { /* an expert has a run of down's rows, but every E-th column of up */
        uint64_t all = up->shape[1], rank = all / experts;
        if (all != down->shape[0])
            return fail_factors(err);
        up = with_strides(arena, up, (uint64_t[]){experts, up->shape[0], rank},
                          (uint64_t[]){1, all, experts}, 3);
        down = td_reshape(arena, down, (uint64_t[]){experts, rank, down->shape[1]}, 3);
        delta->is_stack = true;
    } else {
        uint64_t rank = down->shape[0];
        if (mid && (!is_matrix(down) || mid->ndim < 3 || mid->shape[0] != rank ||
                    mid->shape[1] != rank || rank > TD_MAX_LORA_RANK))
            return fail_factors(err);
        up = td_reshape(arena, up, up->shape, 2);
        down = mid ? fold_mid(context, down, mid) : down;
    }
    if (!(delta->up = up) || !(delta->down = down))
        return td_fail_memory(err);
    uint64_t rank = up->shape[up->ndim - 1];
    bool agree = rank == down->shape[delta->is_stack] &&
                 (!delta->is_stack || up->shape[0] == down->shape[0]);
    return agree && rank <= TD_MAX_LORA_RANK ? TD_OK : fail_factors(err);
}

static td_status load_magnitudes(td_delta *delta, const td_array *const *a, td_error *err)
{
    const td_array *lycoris = a[TD_ENDING_DORA_SCALE];
    delta->magnitudes = lycoris ? lycoris : a[TD_ENDING_MAGNITUDE];
    delta->scales_inputs = lycoris ? !is_along(lycoris, 0) : a[TD_ENDING_EMBEDDING_UP] != NULL;
    if (lycoris && (lycoris->ndim < 2 || !is_along(lycoris, delta->scales_inputs)))
        return td_fail(err, TD_CANNOT_MERGE,
                       "its dora_scale is neither [out, 1] nor [1, in], so its axis is unknown");
    return delta->magnitudes && delta->is_stack
               ? td_fail(err, TD_CANNOT_MERGE, "DoRA is not defined for a stack of experts")
               : TD_OK;
}

/* ---- The scale ---- */

static td_status read_alpha(double *alpha, const td_context *context, const td_adapter *adapter,
                            const td_tensor *tensor, td_reader *reader, td_error *err)
{
    const td_array *array;
    TD_TRY(td_adapter_values(&array, context->arena, adapter, tensor, err));
    if (td_tensor_elements(tensor) != 1)
        return td_fail(err, TD_CANNOT_MERGE, "its alpha is not one number");
    if (!(array = td_convert(context, array, TD_F64)))
        return td_fail_memory(err);
    TD_TRY(td_reader_read((uint8_t *)alpha, reader, array, 0, sizeof *alpha, sizeof *alpha, err));
    TD_TRY(td_open_files_check(&reader->files, err));
    return *alpha != 0 ? TD_OK
                       : td_fail(err, TD_CANNOT_MERGE,
                                 "its alpha is 0, which some tools read as the rank and others as "
                                 "no change; save the alpha that was meant");
}

static td_status check_against(const td_delta *delta, const td_peft *peft, td_error *err)
{
    if (delta->tensors[TD_ENDING_ALPHA])
        return fail_left_over(delta->tensors[TD_ENDING_ALPHA], "lora_alpha is given too", err);
    if (td_peft_is_on(peft, "use_dora") != (delta->magnitudes != NULL))
        return td_fail(err, TD_CANNOT_MERGE,
                       "it has %s magnitude vector, which contradicts use_dora",
                       delta->magnitudes ? "a" : "no");
    if (delta->tensors[TD_ENDING_UP_BIAS] && !td_peft_is_on(peft, "lora_bias"))
        return fail_left_over(delta->tensors[TD_ENDING_UP_BIAS], "lora_bias is off", err);
    return TD_OK;
}

static td_status find_scale(td_delta *delta, const td_context *context, const td_adapter *adapter,
                            const char *parameter, td_reader *reader, td_error *err)
{
    const td_peft *peft;
    td_text path;
    TD_TRY(td_adapter_peft(&peft, &path, adapter, delta->module.name, err));
    uint64_t rank = delta->down->shape[delta->is_stack];
    double scale, alpha = adapter->alpha;
    if (peft) {
        TD_TRY(check_against(delta, peft, err));
        TD_TRY(td_peft_scale(&scale, peft, path, parameter, rank, err));
    } else {
        if (delta->tensors[TD_ENDING_ALPHA])
            TD_TRY(
                read_alpha(&alpha, context, adapter, delta->tensors[TD_ENDING_ALPHA], reader, err));
        scale = alpha != 0 ? alpha / (double)rank : 1;
    }
    delta->scale = (float)(scale * adapter->lora.scale);
    if (!isfinite(delta->scale))
        return td_fail(err, TD_CANNOT_MERGE, "its alpha times lora_scale is not a finite number");
    if (delta->magnitudes && adapter->lora.scale != 1)
        return td_fail(err, TD_CANNOT_MERGE,
                       "it is a DoRA, which tools weaken in different ways; leave lora_scale out");
    return TD_OK;
}

td_status td_delta_load(td_delta *delta, const td_context *context, const td_adapter *adapter,
                        const td_attachment *found, td_reader *reader, td_error *err)
{
    const td_array *a[TD_ENDING_COUNT] = {0};
    for (td_ending i = 0; i < TD_ENDING_COUNT; i++) {
        const td_tensor *tensor = delta->tensors[i];
        if (!tensor || i == TD_ENDING_ALPHA)
            continue;
        TD_TRY(td_adapter_values(&a[i], context->arena, adapter, tensor, err));
        if (!td_dtype_is_real(a[i]->dtype) || a[i]->dtype == TD_F64)
            return td_fail(err, TD_CANNOT_MERGE, "'%.200s' is %s; save the adapter as F32",
                           tensor->name, td_tensor_dtype_name(tensor));
        if (!(a[i] = td_as_f32(context, a[i])))
            return td_fail_memory(err);
    }
    if (a[TD_ENDING_UP] || a[TD_ENDING_EMBEDDING_UP]) {
        TD_TRY(load_factors(delta, context, a, found->experts, err));
        TD_TRY(load_magnitudes(delta, a, err));
        TD_TRY(find_scale(delta, context, adapter, found->parameter, reader, err));
    }
    delta->difference = a[TD_ENDING_DIFF];
    delta->bias = a[a[TD_ENDING_UP_BIAS] ? TD_ENDING_UP_BIAS : TD_ENDING_DIFF_BIAS];
    delta->bias_scale = a[TD_ENDING_UP_BIAS] ? delta->scale : (float)adapter->lora.scale;
    return TD_OK;
}
