#include "core/hub/converted.h"

#include "core/base/util.h"
#include "core/export/container.h"
#include "core/export/metadata.h"
#include "core/form/gguf.h"
#include "core/form/merge.h"
#include "core/hub/loader.h"
#include "core/json/json.h"
#include "core/model/names.h"
#include "core/model/side_json.h"
#include "core/quant/config.h"
#include "core/quant/neighbours.h"

/* Clients refuse a file of over 50 GB, and fetch several smaller ones at a time. */
static const uint64_t shard_bytes = 5000000000;

typedef struct planner {
    td_converted_query of;
    td_converted *converted;
    const td_context *context;
    json_t *config, *metadata;
    td_buffer outputs;          /* td_output, by name until they are written */
    td_buffer shards;           /* td_contents */
    td_dtype dtype;             /* of the tensors that are converted */
    const td_text_files *texts; /* that are made for a GGUF; or NULL */
    uint64_t data_bytes;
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

static bool is_gguf(const td_model *model)
{
    return strcmp(model->format, "gguf") == 0;
}

bool td_is_peft_adapter(const td_model *model)
{
    return model->code == TD_OK && strcmp(stem_of(model), "adapter_model") == 0 &&
           td_model_file(model, td_text_of("adapter_config.json"));
}

td_status td_converted_check(const td_model *model, td_error *err)
{
    if (!model || model->code != TD_OK)
        return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                       "it has no main weights, such as model.safetensors");
    if (strcmp(model->format, "safetensors") != 0 && strcmp(model->format, "pytorch") != 0)
        return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                       "its main weights are %s, not safetensors or PyTorch", model->format);
    if (!td_model_file(model, td_text_of("config.json")) && !td_is_peft_adapter(model))
        return td_fail(err, TD_UNSUPPORTED_CONVERSION, "it has no config.json");
    return TD_OK;
}

/* ---- The tensors ---- */

static td_status read_metadata(planner *p, const td_tensor_set *set, td_error *err)
{
    const td_meta *meta;
    TD_TRY(td_set_metadata(&meta, p->context, set, (td_text){0}, err));
    unsigned changes = TD_CHANGED_FILE | TD_CHANGED_DATA | TD_CHANGED_TYPES;
    /* A GGUF's keys become the config and the tokenizer. */
    p->metadata =
        is_gguf(set->model) ? json_object() : td_export_metadata(meta, set->model, changes);
    if (!json_object_get(p->metadata, "format")) /* transformers 4 needs one */
        p->metadata = td_json_with(p->metadata, "format", json_string("pt"));
    return p->metadata ? TD_OK : td_fail_memory(err);
}

/* If the weights have any other file name, their tensors may not be named as the config's model
 * expects. */
static td_status check_file_name(const planner *p, td_error *err)
{
    const td_converted *converted = p->converted;
    const char *name = td_base_name(p->of.model->id);
    bool is_usual = td_is_main_weights_name(name) && td_matches_any(name, "*.safetensors* *.bin*");
    bool is_auto_gptqs =
        converted->is_quantized && td_model_file(p->of.model, td_text_of("quantize_config.json"));
    if (is_usual || is_auto_gptqs || is_gguf(p->of.model) ||
        (converted->named_weights && strcmp(converted->named_weights, name) == 0))
        return TD_OK;
    return td_fail(err, TD_UNSUPPORTED_CONVERSION,
                   "transformers loads no file of that name, so its tensors may be another "
                   "program's; if they are not, name it model.safetensors or pytorch_model.bin");
}

static td_status add_output(planner *p, const td_loader_facts *facts, const td_entry *entry,
                            td_error *err)
{
    td_query query = {.dtype = td_loader_dtype(facts, entry), .reals_only = true};
    if (p->of.dtype == TD_DTYPE_UNKNOWN && !entry->needs_dtype &&
        td_target_of(entry->dtype) != TD_TARGET_COUNT)
        query.dtype = TD_DTYPE_UNKNOWN;
    td_output output;
    TD_TRY(td_output_plan(&output, p->context, entry, &query, err));
    TD_TRY(td_container_safetensors.check(&output, err));
    td_buffer_append(&p->outputs, &output, sizeof output);
    return td_buffer_check(&p->outputs, err);
}

static td_status add_outputs(planner *p, td_loader_facts *facts, const td_tensor_set *set,
                             td_error *err)
{
    TD_TRY(td_loader_facts_init(facts, p->config, p->dtype, set, err));
    facts->is_mlx |= strcmp(td_quant_text(p->metadata, "format", ""), "mlx") == 0;
    facts->has_f32_on_purpose &= !is_gguf(set->model); /* llama.cpp widens every vector */
    p->converted->is_quantized = facts->is_quantized;

    /* Refused weights are reported first. Otherwise the error would name one of their
     * companions. */
    for (size_t i = 0; i < set->count; i++) {
        td_entry entry = td_set_at(set, i);
        if (td_entry_check(&entry, err) != TD_OK)
            return td_error_context(err, "tensor '%.200s'", entry.name.data);
    }
    for (size_t i = 0; i < set->count; i++) {
        td_entry entry = td_set_at(set, i);
        if (facts->is_quantized && !entry.weight &&
            td_is_activation_scale(set->model, entry.stored))
            continue;
        TD_TRY(td_loader_check(facts, &entry, err));
        if (add_output(p, facts, &entry, err) != TD_OK)
            return td_error_context(err, "tensor '%.200s'", entry.name.data);
    }
    return TD_OK;
}

/* A tensor that is larger than a shard gets one to itself. */
static td_status cut_shards(planner *p, td_error *err)
{
    td_output *outputs = TD_ITEMS(&p->outputs, td_output);
    td_contents shard = {outputs, 0, p->metadata};
    for (uint64_t i = 0, start = 0; i < TD_ITEM_COUNT(&p->outputs, td_output); i++, shard.count++) {
        if (shard.count && p->data_bytes - start + outputs[i].array->bytes > shard_bytes) {
            td_buffer_append(&p->shards, &shard, sizeof shard);
            shard = (td_contents){&outputs[i], 0, p->metadata};
            start = p->data_bytes;
        }
        TD_TRY(td_container_advance(&p->data_bytes, outputs[i].array->bytes, err));
    }
    td_buffer_append(&p->shards, &shard, sizeof shard);
    return td_buffer_check(&p->shards, err);
}

/* ---- Tags ----
 *
 * Clients keep files under their tags, and users pin the commit that is made of the tags. So what
 * is hashed here is a released format, and cannot follow td_view_tag. */

/* What a shard's values come from. An edit to a model card or a tokenizer changes no shard. */
static td_status digest_sources(uint8_t digest[TD_HASH_BYTES], const planner *p, td_error *err)
{
    td_hash hash = td_hash_begin();
    for (size_t i = 0; i < p->of.model->member_count; i++) {
        const td_member *member = &p->of.model->members[i];
        if (member->table || td_index_extension(member->file.name) ||
            (p->converted->is_quantized && td_is_quant_config_file(member->file.name)))
            td_member_hash(&hash, member, p->of.portable);
    }
    const td_model *adapter = p->of.adapter;
    for (size_t i = 0; adapter && i < adapter->member_count; i++) {
        const td_member *member = &adapter->members[i];
        if (member->table || strcmp(member->file.name, "adapter_config.json") == 0)
            td_member_hash(&hash, member, p->of.portable);
    }
    return td_hash_end(digest, &hash, err);
}

static void hash_output(td_hash *hash, const td_output *output)
{
    const td_array *array = output->array;
    td_extent extent;
    if (td_array_find_extent(&extent, array)) {
        td_hash_bytes(hash, (uint64_t[]){1, extent.offset, array->bytes}, 3 * sizeof(uint64_t));
        td_hash_field(hash, extent.file->name, strlen(extent.file->name));
        return;
    }
    const td_tensor_extra *extra = output->stored->extra;
    bool is_dequantized = array->ops->with_dtype;
    const uint64_t *strides = extra && !is_dequantized ? extra->strides : NULL;
    td_axis axes[TD_MAX_RANK];
    td_walk walk = {&(uint64_t){0}, 1, axes, array->ndim};
    for (uint64_t i = array->ndim, dense = 1; i-- > 0; dense *= array->shape[i])
        axes[i] = (td_axis){array->shape[i], strides ? strides[i] : dense};
    td_walk_simplify(&walk);
    bool cuts_blocks = !td_walk_in_blocks(&walk, td_dtypes[output->source].block_elements);

    const char *dtype = td_output_dtype_name(output);
    td_hash_bytes(hash, (uint64_t[]){2, 0, array->bytes}, 3 * sizeof(uint64_t));
    td_hash_field(hash, output->name.data, output->name.length);
    td_hash_field(hash, dtype, strlen(dtype));
    td_hash_field(hash, array->shape, array->ndim * sizeof *array->shape);
    td_hash_field(hash, walk.starts, sizeof *walk.starts);
    td_hash_field(hash, axes, walk.ndim * sizeof *axes);
    td_hash_bytes(hash, (uint64_t[]){cuts_blocks, is_dequantized, TD_CONVERTER_VERSION},
                  3 * sizeof(uint64_t));
}

static td_status tag_file(td_converted_file *file, td_text sources, const td_contents *contents,
                          td_error *err)
{
    td_text text = td_view_header(file->view);
    td_hash hash = td_hash_begin();
    td_hash_field(&hash, sources.data, sources.length);
    td_hash_bytes(&hash, (uint64_t[]){0, 0, text.length}, 3 * sizeof(uint64_t));
    td_hash_bytes(&hash, text.data, text.length);
    for (size_t i = 0; i < contents->count; i++)
        if (contents->outputs[i].array->bytes)
            hash_output(&hash, &contents->outputs[i]);
    return td_hash_end_tag(file->tag, &hash, err);
}

/* ---- The files ---- */

static td_status add_file(td_converted_file **file, planner *p, const char *name, td_error *err)
{
    *file = &p->converted->files[p->converted->file_count++];
    (*file)->name = name;
    return name ? td_view_new(&(*file)->view, p->context->arena, err) : td_fail_memory(err);
}

static td_status add_text(planner *p, const char *name, void write(td_buffer *, const planner *),
                          td_error *err)
{
    td_converted_file *file;
    TD_TRY(add_file(&file, p, name, err));
    td_buffer text = {0};
    write(&text, p);
    TD_TRY(td_view_add_buffer(file->view, &text, err));
    return tag_file(file, td_text_of(""), &(td_contents){0}, err);
}

static void write_index(td_buffer *out, const planner *p)
{
    td_buffer_puts(out, "{\n  \"metadata\": {\"total_size\": ");
    td_buffer_put_u64(out, p->data_bytes);
    td_buffer_puts(out, "},\n  \"weight_map\": {");
    for (size_t i = 0; i < TD_ITEM_COUNT(&p->shards, td_contents); i++) {
        const td_contents *shard = &TD_ITEMS(&p->shards, td_contents)[i];
        for (size_t j = 0; j < shard->count; j++) {
            td_buffer_puts(out, i || j ? ",\n    " : "\n    ");
            td_json_append(out, td_json_text(shard->outputs[j].name));
            td_buffer_printf(out, ": \"%s\"", p->converted->files[i].name);
        }
    }
    td_buffer_puts(out, "\n  }\n}\n");
}

/* Before version 4.56, transformers read the second of these keys. */
static const char *const dtype_keys[] = {"dtype", "torch_dtype"};

static const char *torch_name(td_dtype dtype)
{
    return dtype == TD_F32 ? "float32" : dtype == TD_F16 ? "float16" : "bfloat16";
}

/* Configs of parts, such as text_config, may have settings of their own. False when out of memory.
 */
static bool set_dtype(json_t *config, td_dtype dtype, bool adds_keys)
{
    bool done = true;
    for (size_t i = 0; i < TD_COUNT(dtype_keys); i++)
        if (adds_keys || json_is_string(json_object_get(config, dtype_keys[i])))
            done &= json_object_set_new(config, dtype_keys[i], json_string(torch_name(dtype))) == 0;
    for (void *at = json_object_iter(config); at; at = json_object_iter_next(config, at)) {
        json_t *part = json_object_iter_value(at);
        const char *key = json_object_iter_key(at);
        if ((td_ends_with(key, "_config") && !td_starts_with(key, "quantization")) ||
            json_object_get(part, "model_type"))
            done &= set_dtype(part, dtype, false);
    }
    return done;
}

static td_dtype stated_dtype(const json_t *config)
{
    static const td_dtype floats[] = {TD_F32, TD_F16, TD_BF16};
    const char *name =
        td_quant_text(config, dtype_keys[0], td_quant_text(config, dtype_keys[1], ""));
    for (size_t i = 0; i < TD_COUNT(floats); i++)
        if (strcmp(name, torch_name(floats[i])) == 0)
            return floats[i];
    return TD_DTYPE_UNKNOWN;
}

static void write_config(td_buffer *out, const planner *p)
{
    td_quant_config_remove(p->config, p->converted->is_quantized);
    json_object_del(p->config, "transformers_weights"); /* names the stored file */
    /* diffusers would pass a new key on to the model's constructor. */
    bool is_diffusers =
        json_object_get(p->config, "_class_name") && !json_object_get(p->config, "model_type");
    if (p->of.dtype != TD_DTYPE_UNKNOWN || stated_dtype(p->config) == TD_DTYPE_UNKNOWN)
        out->failed =
            !set_dtype(p->config, p->dtype, !is_diffusers && (p->of.dtype || is_gguf(p->of.model)));
    td_side_json_append(out, p->config);
}

static td_status add_files(planner *p, td_error *err)
{
    td_arena *arena = p->context->arena;
    const char *stem = stem_of(p->of.model);
    size_t count = TD_ITEM_COUNT(&p->shards, td_contents);
    td_converted_file *file =
        td_arena_alloc(arena, (count + 2 + (p->texts ? p->texts->count : 0)) * sizeof *file);
    if (!(p->converted->files = file))
        return td_fail_memory(err);
    for (size_t i = 0; i < count; i++) {
        const char *name = count == 1 ? td_arena_printf(arena, "%s.safetensors", stem)
                                      : td_arena_printf(arena, "%s-%05zu-of-%05zu.safetensors",
                                                        stem, i + 1, count);
        TD_TRY(add_file(&file, p, name, err));
    }
    /* The index is sorted by name, but writing a shard reorders its outputs. */
    if (count > 1)
        TD_TRY(add_text(p, td_arena_printf(arena, "%s.safetensors.index.json", stem), write_index,
                        err));

    uint8_t sources[TD_HASH_BYTES];
    TD_TRY(digest_sources(sources, p, err));
    for (size_t i = 0; i < count; i++) {
        const td_contents *shard = &TD_ITEMS(&p->shards, td_contents)[i];
        file = &p->converted->files[i];
        TD_TRY(td_container_write(file->view, &td_container_safetensors, shard, err));
        TD_TRY(tag_file(file, (td_text){(const char *)sources, sizeof sources}, shard, err));
    }
    for (size_t i = 0; p->texts && i < p->texts->count; i++) {
        TD_TRY(add_file(&file, p, p->texts->files[i].name, err));
        TD_TRY(td_view_add_text(file->view, p->texts->files[i].text, err));
        TD_TRY(tag_file(file, td_text_of(""), &(td_contents){0}, err));
    }
    return td_is_peft_adapter(p->of.model) ? TD_OK : add_text(p, "config.json", write_config, err);
}

static td_status read_config(planner *p, td_error *err)
{
    const td_model *model = p->of.model;
    if (td_is_peft_adapter(model)) /* whose own config stays as it is */
        return (p->config = json_object()) ? TD_OK : td_fail_memory(err);
    if (is_gguf(model)) {
        TD_TRY(td_gguf_config(&p->config, p->context, model, err));
        return td_gguf_side_files(&p->texts, p->context, model, err);
    }
    TD_TRY(td_side_json_read(&p->config, model, "config.json", err));
    if (!json_is_object(p->config))
        return td_fail(err, TD_INVALID_MODEL, "config.json is not a JSON object");
    const char *named = td_quant_text(p->config, "transformers_weights", NULL);
    if (named)
        p->converted->named_weights = td_arena_printf(p->context->arena, "%s", named);
    return td_arena_check(p->context->arena, err);
}

/* Merges the LoRAs into the set and the config, and plans an output for each tensor to load. */
static td_status plan_outputs(const td_tensor_set **set, planner *p, const td_lora *loras,
                              size_t lora_count, td_error *err)
{
    if (lora_count) {
        TD_TRY(td_set_merged(set, p->context, *set, loras, lora_count, err));
        TD_TRY(td_merge_config(p->config, *set, err));
    }
    p->dtype = p->of.dtype               ? p->of.dtype
               : stated_dtype(p->config) ? stated_dtype(p->config)
                                         : TD_BF16;
    TD_TRY(read_metadata(p, *set, err));
    td_loader_facts facts = {0};
    td_status status = add_outputs(p, &facts, *set, err);
    td_loader_facts_free(&facts);
    return status;
}

static td_status plan_files(planner *p, td_error *err)
{
    const td_model *adapter = p->of.adapter;
    const td_tensor_set *set;
    TD_TRY(read_config(p, err));
    TD_TRY(td_set_dequantized(&set, p->context, p->of.model, err));
    TD_TRY(td_set_as_transformers(&set, p->context, set, err));
    if (adapter)
        TD_TRY(td_model_hold(adapter, p->context->arena, err));
    TD_TRY(plan_outputs(&set, p, &(td_lora){adapter, 1}, adapter != NULL, err));
    TD_TRY(check_file_name(p, err));
    TD_TRY(cut_shards(p, err));
    return add_files(p, err);
}

static td_status finish(planner *p, td_status status)
{
    td_buffer_free(&p->outputs);
    td_buffer_free(&p->shards);
    json_decref(p->config);
    json_decref(p->metadata);
    return status;
}

static td_status make_plan(void *plan, const td_context *context, const void *what, td_error *err)
{
    planner p = {*(const td_converted_query *)what, plan, .context = context};
    return finish(&p, plan_files(&p, err));
}

uint64_t td_converted_memory(const td_converted_query *query)
{
    const td_model *model = query->model;
    uint64_t bytes = td_set_dequantized_memory(model) + td_side_json_memory(model) +
                     (is_gguf(model) ? td_gguf_memory(model) : td_model_meta_memory(model)) +
                     (query->adapter ? td_merge_memory(model, query->adapter) : 0);
    for (size_t i = 0; i < model->tensor_count; i++)
        bytes += td_container_memory(td_tensor_name(&model->tensors[i]));
    return bytes;
}

static uint64_t plan_memory(const void *query)
{
    return td_converted_memory(query);
}

static void hash_query(td_hash *hash, const void *what)
{
    const td_converted_query *q = what;
    uint64_t fields[] = {(uintptr_t)q->model, (uintptr_t)q->adapter, q->dtype, q->portable};
    td_hash_bytes(hash, fields, sizeof fields);
}

td_status td_converted_get(const td_converted **converted, const td_context *context,
                           const td_converted_query *query, td_error *err)
{
    static const td_plan_kind kind = {sizeof **converted, hash_query, plan_memory, make_plan};
    const void *plan;
    TD_TRY(td_plan_get(&plan, context, &kind, query, err));
    *converted = plan;
    return TD_OK;
}

/* ---- The description, for a client that fetches tensors instead of files ---- */

static td_status describe_configs(td_buffer *out, const planner *p, td_error *err)
{
    static const char generation_name[] = "generation_config.json";
    td_buffer config = {0}, stored = {0};
    td_status status =
        p->texts ? TD_OK : td_side_text_read(&stored, p->of.model, generation_name, err);
    td_text generation = td_text_in(&stored);
    for (size_t i = 0; p->texts && i < p->texts->count; i++)
        if (strcmp(p->texts->files[i].name, generation_name) == 0)
            generation = p->texts->files[i].text;
    write_config(&config, p);

    /* As text, since Python's JSON may hold Infinity. */
    json_t *files = config.failed ? NULL : json_object();
    files = td_json_with(files, "config.json", td_json_text(td_text_in(&config)));
    if (generation.length)
        files = td_json_with(files, generation_name, td_json_text(generation));
    td_json_append(out, files);
    td_buffer_free(&config);
    td_buffer_free(&stored);
    return status;
}

static td_status describe(td_buffer *out, planner *p, const td_form *form, td_error *err)
{
    const td_tensor_set *set;
    td_form of_base = {form->prefix, .as_transformers = true};
    TD_TRY(read_config(p, err));
    TD_TRY(td_set_in_form(&set, p->context, p->of.model, &of_base, true, err));
    TD_TRY(plan_outputs(&set, p, form->loras, form->lora_count, err));

    td_buffer_puts(out, "{\"files\":");
    TD_TRY(describe_configs(out, p, err));
    td_buffer_puts(out, ",\"tensors\":[");
    for (size_t i = 0; i < TD_ITEM_COUNT(&p->outputs, td_output); i++) {
        const td_output *output = &TD_ITEMS(&p->outputs, td_output)[i];
        const td_array *array = output->array;
        td_entry entry;
        TD_TRY(td_set_find(&entry, set, output->name, err));
        /* Without dtype=, a quantized model's names lead to its tensors as stored. */
        bool is_computed =
            td_target_of(array->dtype) != TD_TARGET_COUNT && td_dtype_is_real(array->dtype) &&
            (p->converted->is_quantized || entry.values || array->dtype != entry.dtype);
        td_buffer_puts(out, i ? "," : "");
        td_json_append(out, json_pack("{so ss so sb}", "name", td_json_text(output->name), "dtype",
                                      td_output_dtype_name(output), "shape",
                                      td_json_shape(array->shape, array->ndim), "computed",
                                      is_computed));
    }
    td_buffer_puts(out, "]}");
    return td_buffer_check(out, err);
}

td_status td_converted_describe(td_buffer *out, const td_context *context, const td_model *model,
                                const td_form *form, td_dtype dtype, td_error *err)
{
    if (td_is_peft_adapter(model))
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "it is an adapter; ask for its base, and give this one as lora=");
    if (!is_gguf(model) && !td_model_file(model, td_text_of("config.json")))
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "it has no config.json; put the one that transformers saved beside it");
    planner p = {{model, .dtype = dtype}, &(td_converted){0}, .context = context};
    TD_TRY(td_context_admit(context, false, td_converted_memory(&p.of), err));
    return finish(&p, describe(out, &p, form, err));
}
