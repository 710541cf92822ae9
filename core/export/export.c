#include "core/export/export.h"

#include <fnmatch.h>
#include <strings.h>

#include "core/export/llama.h"
#include "core/export/metadata.h"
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
    *export = (td_export){.glob = params->match.length ? params->match.data : NULL,
                          .device = params->device};
    TD_TRY(td_container_find(&export->container, params->format, err));
    TD_TRY(parse_dtypes(export, params, arena, err));
    return td_rank_parse(&export->rank, params->shard, params->plan, params->splits,
                         params->split_count, arena, err);
}

typedef struct planner {
    td_view *view;
    const td_model *model;
    const td_export *export;
    const td_tensor *offered; /* the model's, as stored or as decoded */
    size_t offered_count;
    td_llama_plan llama;
    td_buffer tensors; /* td_named_output */
} planner;

static bool decodes(const td_export *export)
{
    return export->reals != TD_DTYPE_UNKNOWN;
}

static td_status choose_cut(td_selector *selector, const planner *p, const td_tensor *tensor,
                            td_error *err)
{
    const td_rank *rank = &p->export->rank;
    const td_split *split = td_rank_find_split(rank, tensor);
    const char *axis = split ? split->axis : NULL;
    if (!split && rank->follows_llama)
        TD_TRY(td_llama_plan_axis(&axis, &p->llama, tensor, err));
    if (axis)
        *selector = (td_selector){.shard = rank->shard, .axis = td_text_of(axis)};
    return TD_OK;
}

static td_status add_tensor(planner *p, const td_tensor *tensor, td_error *err)
{
    const td_export *export = p->export;
    td_class type_class = td_dtypes[tensor->dtype].type_class;
    bool widens = export->integers != TD_DTYPE_UNKNOWN &&
                  (type_class == TD_CLASS_SIGNED || type_class == TD_CLASS_UNSIGNED);
    td_dtype reals = export->tensors ? export->types[tensor - export->tensors] : export->reals;
    td_query ask = {.dtype = widens ? export->integers : reals,
                    .reals_only = !widens,
                    .device = export->device};
    td_named_output named = {.name = td_tensor_name(tensor)};
    TD_TRY(choose_cut(&ask.selector, p, tensor, err));
    td_status status = td_view_plan(&named.output, p->view, tensor, &ask, err);
    if (status == TD_UNEVEN_SHARD) /* its own cure is slice=, which an export does not take */
        return td_fail(err, status,
                       "%.*s; take another number of ranks, or keep it whole with "
                       "split=GLOB:none",
                       (int)strcspn(err->message, ";"), err->message);
    TD_TRY(status);
    TD_TRY(export->container->check(&named, err));
    td_buffer_append(&p->tensors, &named, sizeof named);
    return td_buffer_check(&p->tensors, err);
}

static bool is_wanted(const planner *p, const td_tensor *tensor)
{
    const char *glob = p->export->glob;
    if (!glob || fnmatch(glob, tensor->name, 0) == 0)
        return true;
    /* A packed weight that cannot be decoded keeps its stored name. It must fail an export that
     * asks for its logical one, not go missing. */
    char logical[TD_MAX_NAME_BYTES];
    return decodes(p->export) && td_logical_name(logical, p->model, tensor) &&
           fnmatch(glob, logical, 0) == 0;
}

/* This comes first, or a plan would blame the companions that such a weight leaves behind. */
static td_status check_decodable(planner *p, const td_tensor *tensor, td_error *err)
{
    return td_check_decodable(p->model, tensor, err);
}

static td_status
for_each_wanted(planner *p, td_status step(planner *, const td_tensor *, td_error *), td_error *err)
{
    for (const td_tensor *tensor = p->offered; tensor < p->offered + p->offered_count; tensor++)
        if (is_wanted(p, tensor) && step(p, tensor, err) != TD_OK)
            return td_error_context(err, "tensor '%.200s'", tensor->name);
    return TD_OK;
}

static td_status add_tensors(planner *p, td_error *err)
{
    const char *glob = p->export->glob;
    if (decodes(p->export) && p->export->rank.follows_llama)
        TD_TRY(for_each_wanted(p, check_decodable, err));
    TD_TRY(for_each_wanted(p, add_tensor, err));
    if (glob && !p->tensors.length)
        return td_fail(err, TD_TENSOR_NOT_FOUND,
                       "no tensor matches '%.200s'; a glob covers the whole name, as *.weight does",
                       glob);
    return TD_OK;
}

/* Whether the export's tensor data is, byte for byte, that of the one safetensors file it is of. */
static bool keeps_data(const planner *p, const td_contents *contents)
{
    bool same = p->export->container == &td_container_safetensors &&
                strcmp(p->model->format, "safetensors") == 0 &&
                contents->count == p->model->tensor_count;
    for (size_t i = 0, end = 0; same && i < contents->count; i++) {
        const td_output *output = contents->tensors[i].output;
        const td_tensor *tensor = output->tensor;
        same = !td_output_is_converted(output) && output->bytes == tensor->bytes &&
               tensor->file == 0 && (!end || !tensor->bytes || tensor->offset == end);
        end = tensor->bytes ? tensor->offset + tensor->bytes : end;
    }
    return same;
}

static td_status write_container(planner *p, td_error *err)
{
    const td_container *container = p->export->container;
    td_buffer_sort(&p->tensors, sizeof(td_named_output), container->order);
    td_contents contents = {.tensors = TD_ITEMS(&p->tensors, td_named_output),
                            .count = TD_ITEM_COUNT(&p->tensors, td_named_output)};
    unsigned changes = TD_CHANGED_FILE | (keeps_data(p, &contents) ? 0 : TD_CHANGED_DATA) |
                       (decodes(p->export) ? TD_CHANGED_TYPES : 0);
    contents.metadata = json_incref(p->export->metadata);
    td_status status =
        contents.metadata ? TD_OK : td_export_metadata(&contents.metadata, p->model, changes, err);
    if (status == TD_OK)
        status = container->write(p->view, &contents, err);
    json_decref(contents.metadata);
    return status;
}

td_status td_export_plan(td_view *view, td_model *model, const td_export *export, td_error *err)
{
    planner p = {.view = view,
                 .model = model,
                 .export = export,
                 .offered = model->tensors,
                 .offered_count = model->tensor_count};
    if (decodes(export))
        TD_TRY(td_decoded_tensors(&p.offered, &p.offered_count, model, err));
    if (export->tensors) {
        p.offered = export->tensors;
        p.offered_count = export->count;
    }
    p.llama = (td_llama_plan){model, p.offered, p.offered_count, &export->rank,
                              .decodes = decodes(export)};
    if (export->rank.follows_llama)
        TD_TRY(td_llama_plan_init(&p.llama, err));
    td_status status = add_tensors(&p, err);
    if (status == TD_OK)
        status = write_container(&p, err);
    td_buffer_free(&p.tensors);
    return status;
}
