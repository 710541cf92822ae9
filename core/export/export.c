#include "core/export/export.h"

#include <fnmatch.h>
#include <strings.h>

#include "core/export/llama.h"
#include "core/export/metadata.h"
#include "core/model/side_json.h"
#include "core/quant/schemes.h"

static td_status parse_dtypes(td_export *export, const td_export_params *params, td_arena *arena,
                              td_error *err)
{
    for (td_text item, rest = params->dtype; td_text_next(&item, &rest, ',');) {
        item = td_text_trim(item);
        const char *name = td_arena_text(arena, item.data, item.length);
        if (!name)
            return td_fail_memory(err);
        td_dtype dtype = strcasecmp(name, "compute") == 0 ? params->compute_dtype
                                                          : td_dtype_by_name_any_case(name);
        td_dtype *slot = dtype == TD_I64 ? &export->integers : &export->reals;
        if (td_target_of(dtype) == TD_TARGET_COUNT || *slot != TD_DTYPE_UNKNOWN)
            return td_fail(err, TD_INVALID_PARAMETER,
                           "dtype: '%.*s' is not valid; give one of f32, f16, bf16, f64 and "
                           "compute, and add ',i64' to widen integers too",
                           TD_SHOW(params->dtype));
        *slot = dtype;
    }
    return TD_OK;
}

td_status td_export_parse(td_export *export, const td_export_params *params, td_arena *arena,
                          td_error *err)
{
    *export = (td_export){.glob = params->match.length ? params->match.data : NULL};
    TD_TRY(td_container_find(&export->container, params->format, err));
    TD_TRY(parse_dtypes(export, params, arena, err));
    return td_rank_parse(&export->rank, params->shard, params->plan, params->splits,
                         params->split_count, arena, err);
}

/* All that decides a plan. */
typedef struct description {
    const td_tensor_set *set;
    const td_export *export;
    const td_meta *meta;
} description;

typedef struct planner {
    const td_context *context;
    const td_tensor_set *set;
    const td_export *export;
    td_llama_plan llama;
    td_buffer outputs;
} planner;

static td_status choose_shard(td_selection *selection, const planner *p, const td_entry *entry,
                              td_error *err)
{
    const td_rank *rank = &p->export->rank;
    const td_split *split = td_rank_find_split(rank, entry->name);
    td_cut cut = split ? split->cut : (td_cut){0};
    if (!split && rank->follows_llama)
        TD_TRY(td_llama_plan_cut(&cut, &p->llama, entry, err));
    if (cut.is_cut)
        *selection = (td_selection){TD_SELECT_SHARD, .shard = rank->shard, .axis = cut.axis};
    return TD_OK;
}

/* Integers may be a quantized weight's codes, which only the dequantized set knows to refuse. */
static td_status find_values(td_entry *entry, const planner *p, td_error *err)
{
    const td_tensor_set *set;
    td_text name = td_tensor_name(entry->stored);
    if (entry->values || entry->weight || !td_may_need_dequantizing(entry->model, name))
        return TD_OK;
    TD_TRY(td_set_dequantized(&set, p->context, entry->model, err));
    td_entry found;
    TD_TRY(td_set_find(&found, set, name, err));
    if (found.weight)
        *entry = found;
    return TD_OK;
}

static td_status add_output(planner *p, td_entry entry, td_error *err)
{
    const td_export *export = p->export;
    td_class type_class = td_dtypes[entry.dtype].type_class;
    bool widens = export->integers != TD_DTYPE_UNKNOWN &&
                  (type_class == TD_CLASS_SIGNED || type_class == TD_CLASS_UNSIGNED);
    td_query query = {.dtype = widens ? export->integers : export->reals, .reals_only = !widens};
    TD_TRY(choose_shard(&query.selection, p, &entry, err));
    if (widens)
        TD_TRY(find_values(&entry, p, err));
    td_output output;
    td_status status = td_output_plan(&output, p->context, &entry, &query, err);
    if (status == TD_UNEVEN_SHARD) /* its message suggests slice=, which exports lack */
        return td_fail(err, status,
                       "%.*s; take another number of ranks, or keep it whole with "
                       "split=GLOB:none",
                       (int)strcspn(err->message, ";"), err->message);
    TD_TRY(status);
    TD_TRY(export->container->check(&output, err));
    td_buffer_append(&p->outputs, &output, sizeof output);
    return td_buffer_check(&p->outputs, err);
}

static bool is_wanted(const td_export *export, const td_entry *entry)
{
    if (!export->glob || fnmatch(export->glob, entry->name.data, 0) == 0)
        return true;
    /* A packed weight that cannot be decoded keeps its stored name. It must fail an export that
     * asks for its logical one, not go missing. */
    char logical[TD_MAX_NAME_BYTES];
    return entry->weight && !entry->values &&
           td_logical_name(logical, entry->model, entry->stored) &&
           fnmatch(export->glob, logical, 0) == 0;
}

static td_status check_entry(planner *p, td_entry entry, td_error *err)
{
    (void)p;
    return td_entry_check(&entry, err);
}

static td_status for_each_wanted(planner *p, td_status step(planner *, td_entry, td_error *),
                                 td_error *err)
{
    for (size_t i = 0; i < p->set->count; i++) {
        td_entry entry = td_set_at(p->set, i);
        if (is_wanted(p->export, &entry) && step(p, entry, err) != TD_OK)
            return td_error_context(err, "tensor '%.200s'", entry.name.data);
    }
    return TD_OK;
}

static td_status add_outputs(planner *p, td_error *err)
{
    const td_export *export = p->export;
    if (export->rank.follows_llama) {
        p->llama =
            (td_llama_plan){p->set, &export->rank, .dequantizes = td_export_dequantizes(export)};
        TD_TRY(td_llama_plan_init(&p->llama, p->context, err));
        /* Checked first. Otherwise the error would name a companion of the refused weight. */
        TD_TRY(for_each_wanted(p, check_entry, err));
    }
    TD_TRY(for_each_wanted(p, add_output, err));
    if (export->glob && !p->outputs.length)
        return td_fail(err, TD_TENSOR_NOT_FOUND,
                       "no tensor matches '%.200s'; a glob covers the whole name, as *.weight does",
                       export->glob);
    return TD_OK;
}

/* Whether the export's tensor data is, byte for byte, that of the one safetensors file it is of. */
static bool keeps_data(const planner *p, const td_contents *contents)
{
    const td_model *model = p->set->model;
    bool same = p->export->container == &td_container_safetensors &&
                strcmp(model->format, "safetensors") == 0 && contents->count == model->tensor_count;
    for (size_t i = 0, end = 0; same && i < contents->count; i++) {
        const td_array *array = contents->outputs[i].array;
        const td_tensor *tensor = contents->outputs[i].stored;
        same = !td_array_cost(array).computes && array->bytes == tensor->bytes &&
               tensor->file == 0 && (!end || !tensor->bytes || tensor->offset == end);
        end = tensor->bytes ? tensor->offset + tensor->bytes : end;
    }
    return same;
}

static td_status write_container(td_view *view, planner *p, const td_meta *meta, td_error *err)
{
    const td_container *container = p->export->container;
    td_buffer_sort(&p->outputs, sizeof(td_output), container->order);
    td_contents contents = {TD_ITEMS(&p->outputs, td_output), TD_ITEM_COUNT(&p->outputs, td_output),
                            NULL};
    unsigned changes = TD_CHANGED_FILE | (keeps_data(p, &contents) ? 0 : TD_CHANGED_DATA) |
                       (td_export_dequantizes(p->export) ? TD_CHANGED_TYPES : 0) |
                       (p->set->is_translated ? TD_CHANGED_NAMES : 0);
    contents.metadata = td_export_metadata(meta, p->set->model, changes);
    td_status status = contents.metadata ? td_container_write(view, container, &contents, err)
                                         : td_fail_memory(err);
    json_decref(contents.metadata);
    return status;
}

static td_status make_plan(void *made, const td_context *context, const void *what, td_error *err)
{
    const description *d = what;
    td_export_plan *plan = made;
    TD_TRY(td_set_hold(d->set, context->arena, err));
    TD_TRY(td_view_new(&plan->view, context->arena, err));
    planner p = {.context = context, .set = d->set, .export = d->export};
    td_status status = add_outputs(&p, err);
    if (status == TD_OK)
        status = write_container(plan->view, &p, d->meta, err);
    td_buffer_free(&p.outputs);
    return status == TD_OK ? td_view_tag(plan->tag, plan->view, d->set->model->revision, err)
                           : status;
}

static void hash_description(td_hash *hash, const void *what)
{
    const description *d = what;
    const td_export *export = d->export;
    uint64_t fields[] = {(uintptr_t) export->container, export->reals, export->integers};
    td_set_hash(hash, d->set);
    td_hash_bytes(hash, fields, sizeof fields);
    td_hash_field(hash, export->glob, export->glob ? strlen(export->glob) : 0);
    td_rank_hash(hash, &export->rank);
}

static uint64_t plan_memory(const void *what)
{
    const description *d = what;
    uint64_t bytes = 2 * td_meta_memory(d->meta);
    for (size_t i = 0; i < d->set->count; i++) {
        td_entry entry = td_set_at(d->set, i);
        bytes += is_wanted(d->export, &entry) ? td_container_memory(entry.name) : 0;
    }
    return bytes + (d->export->rank.follows_llama ? td_side_json_memory(d->set->model) : 0);
}

td_status td_export_get(const td_export_plan **plan, const td_context *context,
                        const td_tensor_set *set, const td_export *export, td_error *err)
{
    static const td_plan_kind kind = {sizeof **plan, hash_description, plan_memory, make_plan};
    description d = {set, export, NULL};
    const void *kept;
    TD_TRY(td_set_metadata(&d.meta, context, set, (td_text){0}, err));
    TD_TRY(td_plan_get(&kept, context, &kind, &d, err));
    *plan = kept;
    return TD_OK;
}
