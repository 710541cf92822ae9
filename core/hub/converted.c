#include "core/hub/converted.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/export/export.h"
#include "core/export/metadata.h"
#include "core/hub/config.h"
#include "core/hub/loader.h"
#include "core/json/json.h"
#include "core/model/names.h"
#include "core/model/side_json.h"
#include "core/quant/config.h"
#include "core/quant/neighbours.h"

/* Clients refuse a file of over 50 GB, and fetch several smaller ones at a time. */
static const uint64_t shard_bytes = 5000000000;

typedef struct planner {
    td_converted *converted;
    td_model *model;
    bool portable;
    const td_engine *engine;
    json_t *config;
    size_t tensor_count;
    uint64_t data_bytes;
    td_buffer files; /* td_converted_file */
} planner;

/* What loaders call such weights once they are safetensors. */
static const char *stem_of(const td_model *model)
{
    static const char *const own_stems[] = {"diffusion_pytorch_model", "adapter_model"};
    for (size_t i = 0; i < TD_COUNT(own_stems); i++)
        if (td_starts_with(td_base_name(model->id), own_stems[i]))
            return own_stems[i];
    return "model";
}

bool td_converted_replaces(const td_model *main, const td_model *other)
{
    return td_is_main_weights_name(td_base_name(other->id)) &&
           strcmp(stem_of(main), stem_of(other)) == 0;
}

td_status td_converted_check(const td_model *model, td_error *err)
{
    if (strcmp(model->format, "safetensors") != 0 && strcmp(model->format, "pytorch") != 0)
        return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                       "its main weights are %s, not safetensors or PyTorch", model->format);
    if (!td_model_file(model, td_text_of("config.json")))
        return td_fail(err, TD_UNSUPPORTED_CONVERSION, "it has no config.json");
    return TD_OK;
}

td_status td_converted_plan(td_view *view, td_model *model, const td_converted *converted,
                            const td_converted_file *file, td_error *err)
{
    if (file->text.data)
        return td_view_add_constant(view, file->text, err);
    td_export export = {.container = &td_container_safetensors,
                        .reals = converted->dtype,
                        .integers = TD_DTYPE_UNKNOWN,
                        .device = TD_DEVICE_AUTO,
                        .tensors = converted->tensors + file->first,
                        .types = converted->types + file->first,
                        .count = file->count,
                        .metadata = converted->metadata};
    return td_export_plan(view, model, &export, err);
}

static td_status read_metadata(planner *p, td_error *err)
{
    json_t **metadata = &p->converted->metadata;
    TD_TRY(td_export_metadata(metadata, p->model,
                              TD_CHANGED_FILE | TD_CHANGED_DATA | TD_CHANGED_TYPES, err));
    if (!json_object_get(*metadata, "format")) /* transformers 4 needs one */
        *metadata = td_json_with(*metadata, "format", json_string("pt"));
    return *metadata ? TD_OK : td_fail_memory(err);
}

/* A tensor that is larger than a shard gets one to itself. */
static td_status cut_shards(planner *p, td_error *err)
{
    td_converted_file shard = {0};
    for (size_t i = 0; i < p->tensor_count; i++) {
        const td_tensor *tensor = &p->converted->tensors[i];
        td_dtype dtype = p->converted->types[i];
        uint64_t bytes = td_dtype_is_real(tensor->dtype) && dtype != TD_DTYPE_UNKNOWN
                             ? td_tensor_elements(tensor) * td_dtypes[dtype].block_bytes
                             : tensor->bytes;
        TD_TRY(td_container_advance(&p->data_bytes, bytes, err));
        if (shard.count && shard.bytes + bytes > shard_bytes) {
            td_buffer_append(&p->files, &shard, sizeof shard);
            shard = (td_converted_file){.first = i};
        }
        shard.bytes += bytes;
        shard.count++;
    }
    td_buffer_append(&p->files, &shard, sizeof shard);
    return td_buffer_check(&p->files, err);
}

/* What a shard's values come from. An edit to a model card or a tokenizer changes no shard. */
static td_status digest_sources(uint8_t digest[TD_HASH_BYTES], const planner *p, td_error *err)
{
    td_hash hash = td_hash_begin();
    for (size_t i = 0; i < p->model->member_count; i++) {
        const td_member *member = &p->model->members[i];
        if (member->table || td_index_extension(member->file.name) ||
            (p->converted->is_quantized && td_is_quant_config_file(member->file.name)))
            td_member_hash(&hash, member, p->portable);
    }
    return td_hash_end(digest, &hash, err);
}

/* Plans the file as a request would, for its length and its tag. */
static td_status measure(td_converted_file *file, const planner *p, td_text sources, td_error *err)
{
    td_view *view;
    TD_TRY(td_view_new(&view, p->model, p->engine, err));
    td_status status = td_converted_plan(view, p->model, p->converted, file, err);
    if (status == TD_OK) {
        td_hash hash = td_hash_begin();
        td_hash_field(&hash, sources.data, sources.length);
        td_view_hash(&hash, view);
        file->bytes = td_view_length(view);
        status = td_hash_end_tag(file->tag, &hash, err);
    }
    td_view_free(view);
    return status;
}

static td_status add_shards(planner *p, td_error *err)
{
    uint8_t sources[TD_HASH_BYTES];
    TD_TRY(digest_sources(sources, p, err));
    TD_TRY(cut_shards(p, err));
    td_arena *arena = &p->converted->arena;
    const char *stem = stem_of(p->model);
    size_t count = TD_ITEM_COUNT(&p->files, td_converted_file);
    for (size_t i = 0; i < count; i++) {
        td_converted_file *shard = &TD_ITEMS(&p->files, td_converted_file)[i];
        shard->name = count == 1 ? td_arena_printf(arena, "%s.safetensors", stem)
                                 : td_arena_printf(arena, "%s-%05zu-of-%05zu.safetensors", stem,
                                                   i + 1, count);
        TD_TRY(measure(shard, p, (td_text){(const char *)sources, sizeof sources}, err));
    }
    return td_arena_check(arena, err);
}

static td_status write_index(td_buffer *out, const planner *p, td_error *err)
{
    (void)err;
    td_buffer_puts(out, "{\n  \"metadata\": {\"total_size\": ");
    td_buffer_put_u64(out, p->data_bytes);
    td_buffer_puts(out, "},\n  \"weight_map\": {");
    const td_converted_file *shard = TD_ITEMS(&p->files, td_converted_file);
    for (size_t i = 0; i < p->tensor_count; i++) {
        shard += i == shard->first + shard->count;
        td_buffer_puts(out, i ? ",\n    " : "\n    ");
        td_json_append(out, td_json_text(td_tensor_name(&p->converted->tensors[i])));
        td_buffer_printf(out, ": \"%s\"", shard->name);
    }
    td_buffer_puts(out, "\n  }\n}\n");
    return TD_OK;
}

static td_status write_config(td_buffer *out, const planner *p, td_error *err)
{
    td_quant_config_remove(p->config, p->converted->is_quantized);
    return td_append_converted_config(out, p->config, p->converted->dtype, err);
}

static td_status add_text(planner *p, const char *name,
                          td_status write(td_buffer *, const planner *, td_error *), td_error *err)
{
    td_buffer text = {0};
    td_status status = write(&text, p, err);
    td_converted_file file = {.name = name, .text.length = text.length};
    if (!text.failed)
        file.text.data = td_arena_text(&p->converted->arena, td_buffer_text(&text), text.length);
    td_buffer_free(&text);
    TD_TRY(status);
    TD_TRY(name && file.text.data ? measure(&file, p, td_text_of(""), err) : td_fail_memory(err));
    td_buffer_append(&p->files, &file, sizeof file);
    return td_buffer_check(&p->files, err);
}

static td_status read_config(planner *p, td_error *err)
{
    TD_TRY(td_side_json_read(&p->config, p->model, "config.json", err));
    if (!json_is_object(p->config))
        return td_fail(err, TD_INVALID_MODEL, "config.json is not a JSON object");
    const char *named = td_quant_text(p->config, "transformers_weights", NULL);
    if (named)
        p->converted->named_weights = td_arena_printf(&p->converted->arena, "%s", named);
    return td_arena_check(&p->converted->arena, err);
}

/* Under any other name, nothing says that the tensors' names are those of the config's model. */
static td_status check_file_name(const planner *p, td_error *err)
{
    const td_converted *converted = p->converted;
    const char *name = td_base_name(p->model->id);
    bool is_usual = td_is_main_weights_name(name) && td_matches_any(name, "*.safetensors* *.bin*");
    bool is_auto_gptqs =
        converted->is_quantized && td_model_file(p->model, td_text_of("quantize_config.json"));
    if (is_usual || is_auto_gptqs ||
        (converted->named_weights && strcmp(converted->named_weights, name) == 0))
        return TD_OK;
    return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                   "transformers loads no file of that name, so its tensors may be another "
                   "program's; if they are not, name it model.safetensors or pytorch_model.bin");
}

/* A weight that cannot be decoded comes first, or the companions that it leaves would be blamed. */
static td_status check_tensors(const planner *p, const td_loader_facts *facts, td_error *err)
{
    const td_tensor *tensors = p->converted->tensors;
    for (const td_tensor *t = tensors; t < tensors + p->tensor_count; t++)
        if (td_check_decodable(p->model, t, err) != TD_OK)
            return td_error_context(err, "tensor '%.200s'", t->name);
    for (const td_tensor *t = tensors; t < tensors + p->tensor_count; t++)
        TD_TRY(td_loader_check(facts, t, err));
    return TD_OK;
}

static td_status choose_tensors(planner *p, td_loader_facts *facts, td_error *err)
{
    td_converted *converted = p->converted;
    const td_tensor *decoded;
    size_t count;
    TD_TRY(td_decoded_tensors(&decoded, &count, p->model, err));
    TD_TRY(td_loader_facts_init(facts, p->config, converted->dtype, decoded, count, err));
    facts->is_mlx |= strcmp(td_quant_text(converted->metadata, "format", ""), "mlx") == 0;
    converted->is_quantized = facts->is_quantized;
    converted->tensors = td_arena_alloc(&converted->arena, count * sizeof(td_tensor));
    converted->types = td_arena_alloc(&converted->arena, count * sizeof(td_dtype));
    TD_TRY(td_arena_check(&converted->arena, err));
    for (const td_tensor *t = decoded; t < decoded + count; t++) {
        if (facts->is_quantized && td_is_activation_scale(p->model, t))
            continue;
        converted->types[p->tensor_count] = td_loader_dtype(facts, t);
        converted->tensors[p->tensor_count++] = *t;
    }
    return check_tensors(p, facts, err);
}

static td_status plan_files(planner *p, td_error *err)
{
    td_converted *converted = p->converted;
    TD_TRY(read_config(p, err));
    TD_TRY(read_metadata(p, err));
    td_loader_facts facts = {0};
    td_status status = choose_tensors(p, &facts, err);
    td_loader_facts_free(&facts);
    TD_TRY(status);
    TD_TRY(check_file_name(p, err));
    TD_TRY(add_shards(p, err));
    if (TD_ITEM_COUNT(&p->files, td_converted_file) > 1)
        TD_TRY(add_text(
            p, td_arena_printf(&converted->arena, "%s.safetensors.index.json", stem_of(p->model)),
            write_index, err));
    TD_TRY(add_text(p, "config.json", write_config, err));
    converted->files = td_arena_copy(&converted->arena, p->files.data, p->files.length);
    converted->file_count = TD_ITEM_COUNT(&p->files, td_converted_file);
    return td_arena_check(&converted->arena, err);
}

static void release(td_note *note)
{
    td_converted *converted = (td_converted *)note;
    json_decref(converted->metadata);
    td_arena_free(&converted->arena);
    free(converted);
}

td_status td_converted_get(const td_converted **converted, td_model *model, td_dtype dtype,
                           bool portable, const td_engine *engine, td_error *err)
{
    td_note_slot slot = dtype == TD_F32   ? TD_NOTE_AS_F32
                        : dtype == TD_F16 ? TD_NOTE_AS_F16
                                          : TD_NOTE_AS_BF16;
    *converted = (const td_converted *)model->notes[slot];
    if (*converted)
        return TD_OK;
    td_converted *made = malloc(sizeof *made);
    if (!made)
        return td_fail_memory(err);
    *made = (td_converted){.note = {release}, .dtype = dtype};
    planner p = {.converted = made, .model = model, .portable = portable, .engine = engine};
    td_status status = plan_files(&p, err);
    td_buffer_free(&p.files);
    json_decref(p.config);
    if (status == TD_OK)
        *converted = (const td_converted *)td_model_keep_note(model, slot, &made->note);
    else
        release(&made->note);
    return status;
}
