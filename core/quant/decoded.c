#include "core/quant/decoded.h"

#include <pthread.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/quant/decoder.h"
#include "core/quant/keys.h"
#include "core/quant/neighbours.h"
#include "core/quant/schemes.h"

typedef struct role {
    const td_weight *weight;
    bool is_applied, is_needed; /* as a companion: by some weight, and by one that was refused */
} role;

typedef struct td_decoded {
    td_note note;
    pthread_mutex_t lock; /* held while the rest is worked out */
    atomic_bool is_ready;
    role *roles; /* one for each tensor of the model; NULL if none is quantized */
    const td_tensor *tensors;
    size_t count;
    td_arena arena;
} td_decoded;

static void release(td_note *note)
{
    td_decoded *decoded = (td_decoded *)note;
    pthread_mutex_destroy(&decoded->lock);
    td_arena_free(&decoded->arena);
    free(decoded);
}

static void make_tensor(td_weight *weight, const td_layer *layer, td_arena *arena)
{
    const td_tensor *stored = layer->stored;
    td_tensor *tensor = &weight->tensor;
    *tensor = *stored;
    tensor->dtype = TD_F32;
    tensor->shape = td_arena_copy(arena, layer->shape, layer->ndim * sizeof *layer->shape);
    tensor->ndim = (uint8_t)layer->ndim;
    tensor->bytes = weight->layout.rows * weight->layout.columns * sizeof(float);
    tensor->flags = TD_TENSOR_DECODED;
    tensor->extra = &weight->extra;
    if (!layer->is_renamed)
        return;
    tensor->name_length = (uint16_t)(layer->stem.length + strlen("weight"));
    char *name = td_arena_alloc(arena, tensor->name_length + 1u);
    if (name) {
        memcpy(name, layer->stem.data, layer->stem.length);
        memcpy(name + layer->stem.length, "weight", strlen("weight"));
    }
    tensor->name = name;
}

static td_status add_weight(td_decoded *decoded, td_layer *layer, td_error *err)
{
    const td_model *model = layer->model;
    td_status status = td_recognise(layer, err);
    if (status == TD_OK ? !layer->weight.scheme : status != TD_NEEDS_SCALES)
        return status;
    if (!decoded->roles)
        decoded->roles = td_arena_alloc(&decoded->arena, model->tensor_count * sizeof(role));
    td_weight *weight = td_arena_copy(&decoded->arena, &layer->weight, sizeof *weight);
    TD_TRY(td_arena_check(&decoded->arena, err));

    decoded->roles[layer->stored - model->tensors].weight = weight;
    for (size_t i = 0; i < weight->companion_count; i++) {
        role *companion = &decoded->roles[weight->companions[i] - model->tensors];
        *(status == TD_OK ? &companion->is_applied : &companion->is_needed) = true;
    }
    if (status == TD_OK)
        make_tensor(weight, layer, &decoded->arena);
    else
        *weight = (td_weight){.tensors[TD_PLANE_CODES] = layer->stored,
                              .refusal = td_arena_printf(&decoded->arena, "%s", err->message)};
    return td_arena_check(&decoded->arena, err);
}

static td_status find_weights(td_decoded *decoded, const td_model *model, td_error *err)
{
    const td_tensor *tensor = model->tensors, *end = tensor + model->tensor_count;
    while (tensor < end && !td_may_be_quantized(model, tensor))
        tensor++;
    if (tensor == end)
        return TD_OK;

    td_quant_config config = {0};
    td_source source = {0};
    td_buffer loose_scales = {0};
    td_find_loose_scales(&loose_scales, model);
    td_status status = td_buffer_check(&loose_scales, err);
    if (status == TD_OK && td_has_schemes(model))
        status = td_quant_config_read(&config, model, err);
    if (status == TD_OK &&
        td_check_settings(&config, model, &config.not_understood) == TD_NO_MEMORY)
        status = td_fail_memory(err);
    for (; tensor < end && status == TD_OK; tensor++) {
        if (!td_may_be_quantized(model, tensor))
            continue;
        td_layer layer = {model, &config, &loose_scales, &source, .stored = tensor};
        status = add_weight(decoded, &layer, err);
    }
    if (status == TD_OK)
        status = td_source_check(&source, err);
    td_source_close(&source);
    td_quant_config_free(&config);
    td_buffer_free(&loose_scales);
    return status;
}

static td_status list_tensors(td_decoded *decoded, const td_model *model, td_error *err)
{
    decoded->tensors = model->tensors;
    decoded->count = model->tensor_count;
    if (!decoded->roles)
        return TD_OK;
    td_tensor *tensors = td_arena_alloc(&decoded->arena, model->tensor_count * sizeof *tensors);
    if (!tensors)
        return td_fail_memory(err);
    size_t count = 0;
    for (size_t i = 0; i < model->tensor_count; i++) {
        role *r = &decoded->roles[i];
        if (r->is_applied || r->is_needed)
            r->weight = NULL; /* a narrow scale is no weight that lacks one */
        if (r->weight && !r->weight->refusal)
            tensors[count++] = r->weight->tensor;
        else if (!r->is_applied || r->is_needed)
            tensors[count++] = model->tensors[i];
    }
    qsort(tensors, count, sizeof *tensors, td_tensor_order);
    decoded->tensors = tensors;
    decoded->count = count;
    return TD_OK;
}

static td_status work_out(td_decoded *decoded, const td_model *model, td_error *err)
{
    td_arena_free(&decoded->arena); /* of an attempt that failed */
    decoded->arena = (td_arena){0};
    decoded->roles = NULL;
    TD_TRY(find_weights(decoded, model, err));
    TD_TRY(list_tensors(decoded, model, err));
    decoded->is_ready = true;
    return TD_OK;
}

static td_status get_decoded(td_decoded **result, const td_model *model, td_error *err)
{
    td_decoded *decoded = (td_decoded *)model->notes[TD_NOTE_DECODED];
    if (!decoded) {
        td_decoded *made = malloc(sizeof *made);
        if (!made)
            return td_fail_memory(err);
        *made = (td_decoded){.note = {release}, .lock = PTHREAD_MUTEX_INITIALIZER};
        decoded = (td_decoded *)td_model_keep_note(model, TD_NOTE_DECODED, &made->note);
    }
    *result = decoded;
    if (decoded->is_ready)
        return TD_OK;
    pthread_mutex_lock(&decoded->lock);
    td_status status = decoded->is_ready ? TD_OK : work_out(decoded, model, err);
    pthread_mutex_unlock(&decoded->lock);
    return status;
}

td_status td_decoded_tensors(const td_tensor **tensors, size_t *count, td_model *model,
                             td_error *err)
{
    td_decoded *decoded;
    TD_TRY(get_decoded(&decoded, model, err));
    *tensors = decoded->tensors;
    *count = decoded->count;
    return TD_OK;
}

td_status td_weight_of(const td_weight **weight, const td_model *model, const td_tensor *tensor,
                       td_error *err)
{
    *weight = td_tensor_is_decoded(tensor) ? td_weight_behind(tensor) : NULL;
    if (*weight || !td_may_be_quantized(model, tensor))
        return TD_OK;
    td_decoded *decoded;
    TD_TRY(get_decoded(&decoded, model, err));
    const td_tensor *own = td_model_tensor(model, td_tensor_name(tensor)); /* not a copy */
    if (decoded->roles && own)
        *weight = decoded->roles[own - model->tensors].weight;
    return TD_OK;
}

td_status td_find_decoded(const td_tensor **tensor, td_model *model, td_text name, td_error *err)
{
    *tensor = td_model_tensor(model, name);
    if (!*tensor && !(*tensor = td_packed_as(model, name)))
        return td_model_find_tensor(tensor, model, name, err);
    const td_weight *weight;
    TD_TRY(td_weight_of(&weight, model, *tensor, err));
    if (weight && !weight->refusal)
        *tensor = &weight->tensor;
    return TD_OK;
}

td_status td_find_named(td_tensor *named, const td_tensor **stored, td_model *model, td_text name,
                        td_error *err)
{
    const td_tensor *found = td_model_tensor(model, name);
    if (!found)
        TD_TRY(td_find_decoded(&found, model, name, err));
    *stored = td_stored_tensor(found);
    *named = **stored;
    named->name = name.data;
    named->name_length = (uint16_t)name.length;
    named->shape = found->shape;
    named->ndim = found->ndim;
    return TD_OK;
}

td_status td_weight_check(const td_weight *weight, const td_model *model, td_error *err)
{
    td_status status = weight->refusal ? td_refuse(err, "%s", weight->refusal)
                                       : td_check_group_index(weight, model, err);
    if (status != TD_NEEDS_SCALES)
        return status;
    td_error reason = *err;
    return td_refuse(err, "it is quantized and cannot be decoded: %.800s; %s", reason.message,
                     "without dtype=, its stored tensors are served as they are");
}

td_status td_check_decodable(const td_model *model, const td_tensor *tensor, td_error *err)
{
    const td_weight *weight;
    TD_TRY(td_weight_of(&weight, model, tensor, err));
    return weight ? td_weight_check(weight, model, err) : TD_OK;
}

td_status td_weight_verify(const td_weight *weight, const td_model *model, td_error *err)
{
    for (size_t i = 0; i < weight->companion_count; i++)
        if (weight->companions[i]->file != weight->tensor.file)
            TD_TRY(td_file_verify(td_model_file_of(model, weight->companions[i]), err));
    for (size_t i = model->member_count; i-- > 0 && !model->members[i].table;)
        if (td_is_quant_config_file(model->members[i].file.name))
            TD_TRY(td_file_verify(&model->members[i].file, err));
    return TD_OK;
}
