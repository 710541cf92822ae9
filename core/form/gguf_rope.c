/* These are written as rope_theta and rope_scaling, which transformers 4 and 5 both read. */
#include "core/form/gguf_rope.h"

#include "core/json/json.h"

enum { LLAMA3_CONTEXT = 8192, LLAMA3_LOW = 1, LLAMA3_HIGH = 4 };
enum { GEMMA3_LONG_CONTEXT = 131072, GEMMA3_FACTOR = 8 };

static const char original_key[] = "rope.scaling.original_context_length";

typedef struct rope {
    td_gguf_outline *outline;
    td_gguf_keys *keys;
    double theta;
    uint64_t context, pairs;            /* of each head's rows, that are turned */
    float *divisors, *longer, *shorter; /* of each pair's frequency; or NULL */
} rope;

/* *factors stays NULL if the tensor is absent, or empty as Ollama writes it. */
static td_status read_factors(float **factors, const rope *r, const td_context *context,
                              const char *name, td_error *err)
{
    td_entry entry = td_gguf_tensor(r->outline, name);
    if (!entry.name.data || !td_entry_elements(&entry))
        return TD_OK;
    if (td_entry_elements(&entry) != r->pairs || entry.dtype != TD_F32 || entry.weight)
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "tensor '%s' must be %" PRIu64 " F32 factors; convert the model again", name,
                       r->pairs);
    const td_array *array = td_entry_values(context->arena, &entry);
    if (!array || !(*factors = td_arena_alloc(context->arena, array->bytes)))
        return td_fail_memory(err);
    td_reader reader = td_reader_for(context);
    td_status status =
        td_reader_read((uint8_t *)*factors, &reader, array, 0, array->bytes, array->bytes, err);
    if (status == TD_OK)
        status = td_open_files_check(&reader.files, err);
    td_reader_close(&reader);
    for (size_t i = 0; status == TD_OK && i < r->pairs; i++)
        if (!isfinite((*factors)[i]) || (*factors)[i] <= 0)
            return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                           "tensor '%s' holds a factor of %g; convert the model again", name,
                           (double)(*factors)[i]);
    return status;
}

static json_t *list_of(const rope *r, const float *factors)
{
    json_t *list = json_array();
    for (size_t i = 0; i < r->pairs; i++)
        list = td_json_push(list, json_real(td_shortest_decimal(factors[i])));
    return list;
}

static json_t *with_lists(json_t *scaling, const rope *r, const float *longer, const float *shorter)
{
    scaling = td_json_with(scaling, "long_factor", list_of(r, longer));
    return td_json_with(scaling, "short_factor", list_of(r, shorter));
}

/* Llama 3 leaves short waves alone, divides the frequency of long ones, and blends between. */
static bool fits_llama3(const rope *r, double factor)
{
    for (size_t i = 0; i < r->pairs; i++) {
        double turns = LLAMA3_CONTEXT / (2 * M_PI * pow(r->theta, (double)i / (double)r->pairs));
        double kept = fmin(fmax((turns - LLAMA3_LOW) / (LLAMA3_HIGH - LLAMA3_LOW), 0), 1);
        if (fabs((double)r->divisors[i] * ((1 - kept) / factor + kept) - 1) > 1e-4)
            return false;
    }
    return true;
}

/* The converter keeps only the result of Llama 3's settings. If the usual ones do not give it,
 * longrope with two equal lists divides by any factors at all. */
static json_t *scaling_by_divisors(const rope *r)
{
    double factor = td_shortest_decimal(r->divisors[r->pairs - 1]);
    if (fits_llama3(r, factor))
        return json_pack("{ss sf sf sf si}", "rope_type", "llama3", "factor", factor,
                         "low_freq_factor", (double)LLAMA3_LOW, "high_freq_factor",
                         (double)LLAMA3_HIGH, "original_max_position_embeddings", LLAMA3_CONTEXT);
    json_t *scaling =
        json_pack("{ss sf sf sI}", "rope_type", "longrope", "factor", 1.0, "attention_factor", 1.0,
                  "original_max_position_embeddings", (json_int_t)r->context);
    return with_lists(scaling, r, r->divisors, r->divisors);
}

/* transformers 4 allows Phi-3 just three keys here, so the usual attention factor is left out. */
static json_t *scaling_by_two_lists(const rope *r)
{
    double original = (double)td_gguf_count(r->keys, original_key, TD_NO_COUNT);
    double stretch = (double)r->context / original;
    double usual = stretch > 1 ? sqrt(1 + log(stretch) / log(original)) : 1;
    double factor = td_gguf_real(r->keys, "rope.scaling.attn_factor", usual);
    json_t *scaling = with_lists(json_pack("{ss}", "type", "longrope"), r, r->longer, r->shorter);
    return fabs(factor / usual - 1) < 1e-6
               ? scaling
               : td_json_with(scaling, "attention_factor", json_real(factor));
}

static json_t *read_scaling(const rope *r)
{
    td_gguf_keys *keys = r->keys;
    unsigned traits = r->outline->architecture->traits;
    /* Ollama drops the scaling of the larger Gemma 3 models, and assumes it when it runs them. */
    bool is_assumed =
        traits & TD_GGUF_LOCAL_ROPE && r->outline->is_ollamas && r->context >= GEMMA3_LONG_CONTEXT;
    double factor = td_gguf_real(keys, "rope.scale_linear", is_assumed ? GEMMA3_FACTOR : 0);
    factor = td_gguf_real(keys, "rope.scaling.factor", factor);
    td_text type = td_gguf_word(keys, "rope.scaling.type", "linear");
    bool is_linear = td_text_is(type, "linear"), has_lists = r->longer && r->shorter;

    if (td_text_is(type, "none") || (is_linear && (factor == 0 || factor == 1)) ||
        (has_lists && td_text_is(type, "longrope")))
        return has_lists     ? scaling_by_two_lists(r)
               : r->divisors ? scaling_by_divisors(r)
                             : json_null();
    if (r->divisors || traits & TD_GGUF_LONG_ROPE || !(is_linear || td_text_is(type, "yarn")))
        td_gguf_refuse_key(keys, "rope.scaling.type", "which is not translated for this model");
    if (is_linear)
        return json_pack("{ss sf}", "rope_type", "linear", "factor", factor);

    uint64_t original = td_gguf_count(keys, original_key, 0);
    if (!original || factor == 0)
        td_gguf_refuse_key(keys, original ? "rope.scaling.factor" : original_key,
                           "and yarn needs it; convert the model with llama.cpp");
    return json_pack("{ss sf sI}", "rope_type", "yarn", "factor", factor,
                     "original_max_position_embeddings", (json_int_t)original);
}

static json_t *with_phi3_settings(json_t *config, const rope *r)
{
    /* transformers rounds the product down, so the fraction must not fall short. */
    double head = (double)r->outline->sizes[TD_SIZE_HEAD], turned = 2 * (double)r->pairs;
    double fraction = turned / head;
    if (fraction * head < turned)
        fraction = nextafter(fraction, 1);
    config = td_json_with(config, "partial_rotary_factor", json_real(fraction));
    return td_json_with(config, "original_max_position_embeddings",
                        json_integer((json_int_t)td_gguf_count(r->keys, original_key, r->context)));
}

static uint64_t count_pairs(td_gguf_outline *o)
{
    unsigned traits = o->architecture->traits;
    uint64_t head = o->sizes[TD_SIZE_HEAD];
    uint64_t turned = td_gguf_count(&o->keys, "rope.dimension_count", head);
    if (traits & TD_GGUF_PERMUTED && turned == o->sizes[TD_SIZE_WIDTH] / o->heads)
        turned = head; /* Ollama writes that whatever the size of a head */
    if (!turned || turned % 2 || turned > head || (turned < head && !(traits & TD_GGUF_LONG_ROPE)))
        td_gguf_refuse_key(&o->keys, "rope.dimension_count", "which does not fit its heads");
    return turned / 2;
}

td_status td_gguf_add_rope(json_t **config, td_gguf_outline *o, const td_context *context,
                           td_error *err)
{
    const td_gguf_architecture *architecture = o->architecture;
    td_gguf_keys *keys = &o->keys;
    rope r = {o, keys, .context = o->sizes[TD_SIZE_CONTEXT], .pairs = count_pairs(o)};
    r.theta = architecture->theta != 0 ? architecture->theta : 1e4;
    if (architecture->traits & TD_GGUF_LOCAL_ROPE) {
        r.theta = td_gguf_real(keys, "rope.global.freq_base", r.theta);
        double local = td_gguf_real(keys, "rope.local.freq_base", 1e4);
        local = td_gguf_real(keys, "rope.freq_base_swa", local);
        *config = td_json_with(*config, "rope_local_base_freq", json_real(local));
    }
    if ((r.theta = td_gguf_real(keys, "rope.freq_base", r.theta)) == 0)
        td_gguf_refuse_key(keys, "rope.freq_base", "and must be above 0");
    TD_TRY(td_gguf_keys_check(keys, err));

    TD_TRY(read_factors(&r.divisors, &r, context, "rope_freqs.weight", err));
    TD_TRY(read_factors(&r.longer, &r, context, "rope_factors_long.weight", err));
    TD_TRY(read_factors(&r.shorter, &r, context, "rope_factors_short.weight", err));
    if (!r.longer != !r.shorter)
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "tensor 'rope_factors_%s.weight' is missing; convert the model again",
                       r.longer ? "short" : "long");
    if (architecture->traits & TD_GGUF_LONG_ROPE)
        *config = with_phi3_settings(*config, &r);
    *config = td_json_with(*config, "rope_theta", json_real(r.theta));
    *config = td_json_with(*config, "rope_scaling", read_scaling(&r));
    return TD_OK;
}
