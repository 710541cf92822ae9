#include "core/quant/weight.h"

#include "core/base/util.h"
#include "core/quant/keys.h"
#include "core/quant/neighbours.h"
#include "core/quant/schemes.h"
#include "kernels/number.h"

enum { BATCH_BYTES = 16 * 1024 }; /* of a plane that is checked */

/* ---- Finding ---- */

typedef struct finder {
    const td_model *model;
    td_arena *arena;
    td_role *roles;
    bool *is_needed; /* each tensor: as a companion, by a weight that was refused */
} finder;

static void set_name_and_shape(td_weight *weight, const td_layer *layer, td_arena *arena)
{
    weight->shape = td_arena_copy(arena, layer->shape, layer->ndim * sizeof *layer->shape);
    weight->ndim = layer->ndim;
    weight->name = td_tensor_name(layer->stored);
    if (!layer->is_renamed)
        return;
    size_t length = layer->stem.length + strlen("weight");
    char *name = td_arena_alloc(arena, length + 1);
    if (name)
        memcpy(mempcpy(name, layer->stem.data, layer->stem.length), "weight", sizeof "weight");
    weight->name = (td_text){name, length};
}

static td_status add_weight(finder *f, td_layer *layer, td_error *err)
{
    const td_model *model = f->model;
    td_status status = td_recognise(layer, err);
    if (status == TD_OK ? !layer->weight.scheme : status != TD_NEEDS_SCALES)
        return status;
    if (!f->roles) {
        f->roles = td_arena_alloc(f->arena, model->tensor_count * sizeof *f->roles);
        f->is_needed = td_arena_alloc(f->arena, model->tensor_count * sizeof(bool));
    }
    td_weight *weight = td_arena_copy(f->arena, &layer->weight, sizeof *weight);
    TD_TRY(td_arena_check(f->arena, err));

    f->roles[layer->stored - model->tensors].weight = weight;
    for (size_t i = 0; i < weight->companion_count; i++) {
        ptrdiff_t at = weight->companions[i] - model->tensors;
        *(status == TD_OK ? &f->roles[at].is_used_up : &f->is_needed[at]) = true;
    }
    if (status == TD_OK)
        set_name_and_shape(weight, layer, f->arena);
    else
        *weight = (td_weight){.refusal = td_arena_printf(f->arena, "%s", err->message)};
    return td_arena_check(f->arena, err);
}

static td_status add_weights(finder *f, const td_tensor *first, td_error *err)
{
    const td_model *model = f->model;
    td_quant_config config = {0};
    td_open_files files = {0};
    td_buffer loose_scales = {0};
    td_find_loose_scales(&loose_scales, model);
    td_status status = td_buffer_check(&loose_scales, err);
    if (status == TD_OK && td_has_schemes(model))
        status = td_quant_config_read(&config, model, err);
    if (status == TD_OK &&
        td_check_settings(&config, model, &config.not_understood) == TD_NO_MEMORY)
        status = td_fail_memory(err);
    for (const td_tensor *t = first; t < model->tensors + model->tensor_count && status == TD_OK;
         t++)
        if (td_may_be_quantized(model, t))
            status =
                add_weight(f, &(td_layer){model, &config, &loose_scales, &files, .stored = t}, err);
    if (status == TD_OK)
        status = td_open_files_check(&files, err);
    td_open_files_close(&files);
    td_quant_config_free(&config);
    td_buffer_free(&loose_scales);
    return status;
}

td_status td_find_weights(const td_role **roles, const td_model *model, td_arena *arena,
                          td_error *err)
{
    finder f = {model, .arena = arena};
    size_t first = 0;
    while (first < model->tensor_count && !td_may_be_quantized(model, &model->tensors[first]))
        first++;
    if (first < model->tensor_count)
        TD_TRY(add_weights(&f, &model->tensors[first], err));
    for (size_t i = 0; f.roles && i < model->tensor_count; i++)
        /* A companion of a narrow type looks like a weight without scales, and is none. */
        if (f.roles[i].is_used_up || f.is_needed[i])
            f.roles[i] = (td_role){.is_used_up = !f.is_needed[i]};
    *roles = f.roles;
    return TD_OK;
}

/* ---- Checking what the planes hold ---- */

/* Reads as much of the tensor from byte `at` on as a batch holds. */
static td_status read_batch(uint8_t *dst, size_t *length, td_open_files *files,
                            const td_model *model, const td_tensor *tensor, uint64_t at,
                            td_error *err)
{
    *length = td_min(tensor->bytes - at, BATCH_BYTES);
    return td_open_files_read(dst, files, td_model_file_of(model, tensor), tensor->offset + at,
                              *length, err);
}

/* Format gptq stores each zero point minus 1. GPTQModel subtracts on the whole word, so a zero
 * point of 0 becomes all ones and borrows from the next field. Readers disagree on both values, so
 * such a weight is refused. */
static td_status check_zeros(const td_weight *weight, const td_model *model, td_open_files *files,
                             td_error *err)
{
    const td_tensor *zeros = weight->tensors[TD_PLANE_ZEROS];
    uint8_t bytes[BATCH_BYTES];
    unsigned bits = weight->layout.zeros.bits, pending = 0, held = 0, ones = (1u << bits) - 1;
    for (size_t at = 0, length; at < zeros->bytes; at += length) {
        TD_TRY(read_batch(bytes, &length, files, model, zeros, at, err));
        for (size_t i = 0; i < length; i++)
            for (pending |= (unsigned)bytes[i] << held, held += 8; held >= bits;
                 held -= bits, pending >>= bits)
                if ((pending & ones) == ones)
                    return td_refuse(err, "GPTQModel wrote a zero point of 0, which format gptq "
                                          "cannot hold; save the model as gptq_v2");
    }
    return TD_OK;
}

td_status td_check_groups(bool *is_shuffled, const td_weight *weight, const uint8_t *entries,
                          uint64_t first, size_t count, td_error *err)
{
    uint64_t groups = td_groups_in_row(&weight->layout), span = weight->layout.scales.column_span;
    for (size_t i = 0; i < count; i++) {
        uint64_t group = td_load_u32(entries + 4 * i);
        if (group >= groups)
            return td_refuse(err,
                             "entry %" PRIu64 " of '%.200s' is %" PRId32 ", but there are %" PRIu64
                             " groups, so the file is corrupt",
                             first + i, weight->tensors[TD_PLANE_GROUP_INDEX]->name, (int32_t)group,
                             groups);
        *is_shuffled |= first + i - group * span >= span;
    }
    return TD_OK;
}

static td_status check_group_index(bool *is_shuffled, const td_weight *weight,
                                   const td_model *model, td_open_files *files, td_error *err)
{
    const td_tensor *index = weight->tensors[TD_PLANE_GROUP_INDEX];
    uint8_t bytes[BATCH_BYTES], any_bits = 0;
    for (size_t at = 0, length; at < index->bytes; at += length) {
        TD_TRY(read_batch(bytes, &length, files, model, index, at, err));
        TD_TRY(td_check_groups(is_shuffled, weight, bytes, at / 4, length / 4, err));
        for (size_t i = 0; i < length; i++)
            any_bits |= bytes[i];
    }
    if (*is_shuffled && !any_bits)
        return td_refuse(err, "'%.200s' is all zeros, which some readers obey and others ignore",
                         index->name);
    return TD_OK;
}

static td_status check_planes(const td_weight *weight, const td_model *model, td_error *err)
{
    td_open_files files = {0};
    bool is_shuffled = false;
    td_status status = weight->may_borrow_zeros ? check_zeros(weight, model, &files, err) : TD_OK;
    if (status == TD_OK && weight->tensors[TD_PLANE_GROUP_INDEX])
        status = check_group_index(&is_shuffled, weight, model, &files, err);
    if (td_open_files_check(&files, err) != TD_OK)
        status = err->code;
    td_open_files_close(&files);
    if (status == TD_OK) /* threads may race here, but they all store the same value */
        ((td_weight *)weight)->state = is_shuffled ? TD_WEIGHT_SHUFFLED : TD_WEIGHT_IN_ORDER;
    return status;
}

td_status td_weight_check(const td_weight *weight, const td_model *model, td_error *err)
{
    if (weight->state != TD_WEIGHT_UNCHECKED)
        return TD_OK;
    td_status status =
        weight->refusal ? td_refuse(err, "%s", weight->refusal) : check_planes(weight, model, err);
    if (status != TD_NEEDS_SCALES)
        return status;
    td_error reason = *err;
    return td_refuse(err, "it is quantized and cannot be decoded: %.800s; %s", reason.message,
                     "without dtype=, its stored tensors are served as they are");
}

td_status td_weight_verify(const td_weight *weight, const td_model *model,
                           const td_open_files *files, td_error *err)
{
    for (size_t i = 0; i < weight->companion_count; i++) {
        const td_file *file = td_model_file_of(model, weight->companions[i]);
        if (td_open_files_find(files, file) < 0)
            TD_TRY(td_file_verify(file, err));
    }
    for (size_t i = model->member_count; i-- > 0 && !model->members[i].table;)
        if (td_is_quant_config_file(model->members[i].file.name))
            TD_TRY(td_file_verify(&model->members[i].file, err));
    return TD_OK;
}
