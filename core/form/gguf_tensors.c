/* A GGUF's tensors as transformers saves them. */
#include "core/form/gguf.h"
#include "core/form/gguf_outline.h"
#include "core/form/gguf_vocabulary.h"
#include "core/form/minus_one.h"

/* Rotary embeddings turn pairs of a head's rows. transformers pairs row j with row j + D/2, and
 * llama.cpp's converter moves each pair together. For D = 8:
 *
 *   transformers   | 0 | 1 | 2 | 3 | 4 | 5 | 6 | 7 |
 *   llama.cpp      | 0 | 4 | 1 | 5 | 2 | 6 | 3 | 7 |
 */
const td_array *td_gguf_permute(td_arena *arena, const td_array *input, uint64_t head_size,
                                bool to_gguf)
{
    if (!input || !input->bytes)
        return input;
    uint64_t row = input->bytes / td_dtypes[input->dtype].block_bytes / input->shape[0];
    uint64_t outer = to_gguf ? head_size / 2 : 2;
    uint64_t counts[] = {input->shape[0] / head_size, outer, head_size / outer, row};
    uint64_t strides[] = {head_size * row, row, outer * row, 1};
    td_walk walk;
    if (!td_walk_init(&walk, counts, strides, TD_COUNT(counts), arena))
        return NULL;
    td_walk_simplify(&walk);
    return td_gather(arena, input, &walk, input->shape, input->ndim);
}

/* A transpose cuts through blocks, so those are decoded first. */
static const td_array *transpose(const td_context *context, const td_array *input)
{
    if (td_dtypes[input->dtype].block_elements > 1)
        input = td_as_f32(context, input);
    uint64_t *shape = td_arena_alloc(context->arena, 4 * sizeof *shape);
    if (!input || !shape)
        return NULL;
    uint64_t *strides = shape + 2;
    shape[0] = strides[1] = input->shape[1];
    shape[1] = input->shape[0];
    strides[0] = 1;
    return td_gather_strided(context->arena, input, strides, shape, 2);
}

static const td_array *one_expert(td_arena *arena, const td_array *stack, uint64_t expert)
{
    uint64_t blocks = stack->bytes / td_dtypes[stack->dtype].block_bytes / stack->shape[0];
    td_walk walk;
    if (!td_walk_init(&walk, &blocks, NULL, 1, arena))
        return NULL;
    walk.starts[0] = expert * blocks;
    td_walk_simplify(&walk);
    return td_gather(arena, stack, &walk, stack->shape + 1, 2);
}

typedef struct translation {
    const td_context *context;
    td_gguf_outline outline;
    td_buffer entries;
} translation;

static td_status add_entry(translation *t, td_entry entry, const char *name, td_error *err)
{
    if (!name)
        return td_fail_memory(err);
    entry.name = td_text_of(name);
    td_buffer_append(&t->entries, &entry, sizeof entry);
    return td_buffer_check(&t->entries, err);
}

static td_status add_experts(translation *t, td_entry entry, const td_array *stack,
                             const char *pattern, td_error *err)
{
    td_arena *arena = t->context->arena;
    int before = (int)strcspn(pattern, "#");
    for (uint64_t i = 0; i < stack->shape[0]; i++) {
        TD_TRY(td_entry_derive(&entry, one_expert(arena, stack, i), err));
        const char *name =
            td_arena_printf(arena, "%.*s%" PRIu64 "%s", before, pattern, i, pattern + before + 1);
        TD_TRY(add_entry(t, entry, name, err));
    }
    return TD_OK;
}

static td_status find_values(const td_array **values, td_arena *arena, const td_entry *entry,
                             td_error *err)
{
    TD_TRY(td_entry_check(entry, err));
    if (entry->dtype == TD_DTYPE_UNKNOWN || !td_can_convert(entry->dtype, TD_TO_F32))
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE, "tensord cannot decode its type, %s",
                       td_tensor_dtype_name(entry->stored));
    return (*values = td_entry_values(arena, entry)) ? TD_OK : td_fail_memory(err);
}

static td_status translate(translation *t, td_entry entry, td_error *err)
{
    const td_gguf_outline *o = &t->outline;
    td_arena *arena = t->context->arena;
    td_gguf_place place;
    if (!td_gguf_locate(&place, o->architecture, entry.name))
        return TD_OK; /* the outline has found that it may be left out */
    td_gguf_name name = td_gguf_name_at(&place, o->architecture);
    name.is_permuted &= !(place.is_bias && o->is_ollamas); /* whose converter forgets the biases */
    bool is_plus_one = o->architecture->traits & TD_GGUF_GEMMA && !place.module->columns;

    if (entry.ndim == 3 || name.is_permuted || name.is_transposed || is_plus_one) {
        const td_array *values = NULL;
        TD_TRY(find_values(&values, arena, &entry, err));
        if (entry.ndim == 3)
            return add_experts(t, entry, values, name.text, err);
        if (entry.ndim == 1 && td_dtypes[values->dtype].block_elements > 1) /* rows are elements */
            values = td_as_f32(t->context, values);
        values = name.is_permuted ? td_gguf_permute(arena, values, o->sizes[TD_SIZE_HEAD], false)
                 : is_plus_one    ? td_minus_one(t->context, values)
                                  : transpose(t->context, values);
        TD_TRY(td_entry_derive(&entry, values, err));
    }
    return add_entry(t, entry, td_arena_printf(arena, "%s", name.text), err);
}

static td_status make_set(void *plan, const td_context *context, const void *what, td_error *err)
{
    const td_tensor_set *from = what;
    td_tensor_set *set = plan;
    translation t = {.context = context};
    TD_TRY(td_gguf_outline_read(&t.outline, context, from, err));
    for (size_t i = 0; i < from->count; i++) {
        td_entry entry = td_set_at(from, i);
        if (translate(&t, entry, err) != TD_OK) {
            td_buffer_free(&t.entries);
            return td_error_context(err, "tensor '%.*s'", TD_SHOW(entry.name));
        }
    }
    TD_TRY(td_set_derive(set, from, &t.entries, context->arena, err));
    set->is_translated = true;
    return TD_OK;
}

static void hash_set(td_hash *hash, const void *from)
{
    td_set_hash(hash, from);
}

static uint64_t tensors_memory(const td_model *model)
{
    enum { BYTES_FOR_A_TENSOR = 2 * sizeof(td_entry) + 512 }; /* with its name and arrays */
    return td_gguf_tensor_count(model) * BYTES_FOR_A_TENSOR;
}

static uint64_t set_memory(const void *what)
{
    const td_model *model = ((const td_tensor_set *)what)->model;
    return tensors_memory(model) + td_model_meta_memory(model);
}

td_status td_set_from_gguf(const td_tensor_set **set, const td_context *context,
                           const td_tensor_set *from, td_error *err)
{
    static const td_plan_kind kind = {sizeof **set, hash_set, set_memory, make_set};
    const void *plan;
    TD_TRY(td_plan_get(&plan, context, &kind, from, err));
    *set = plan;
    return TD_OK;
}

/* The tensors count twice, since a caller plans an output for each expert too. */
uint64_t td_gguf_memory(const td_model *model)
{
    return 2 * tensors_memory(model) + td_gguf_tokenizer_memory(model);
}
