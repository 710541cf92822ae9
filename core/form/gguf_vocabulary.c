#include "core/form/gguf_vocabulary.h"

#include <stdlib.h>

#include "core/base/clock.h"
#include "core/json/reader.h"

/* A token is cut at each of its characters, so the work grows with the square of this. Real ones
 * have under 100 bytes. */
enum { MAX_CUT_BYTES = 512 };

/* Real merges take under a third of this. Only tokens that are all parts of each other pass it. */
static uint64_t max_text_bytes(const td_model *model)
{
    return td_model_meta_memory(model) + TD_SMALL_BYTES;
}

uint64_t td_gguf_tokenizer_memory(const td_model *model)
{
    return max_text_bytes(model) + td_model_meta_memory(model) / 2;
}

/* ---- Reading ---- */

/* Reads one item of a list from `json`. */
typedef td_status read_item_fn(void *state, td_json_reader *json, size_t index, td_error *err);

static td_status fail_list(const char *key, const char *fault, td_error *err)
{
    return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE, "its key '%s' %s; convert the model again",
                   key, fault);
}

static td_status read_items(const char *text, const char *key, size_t min_count,
                            read_item_fn *read_item, void *state, td_error *err)
{
    td_json_reader json;
    td_json_reader_init(&json, td_text_of(text));
    td_json_enter(&json, '[');
    td_status status = TD_OK;
    size_t count = 0;
    while (status == TD_OK && td_json_next_item(&json))
        status = read_item(state, &json, count++, err);
    td_json_reader_free(&json);
    if (json.failure == TD_JSON_NO_MEMORY)
        return td_fail_memory(err);
    if (json.failure)
        return fail_list(key, "is not a list of the right type", err);
    return status == TD_OK && count < min_count ? fail_list(key, "has too few items", err) : status;
}

/* The list is not made a kept plan, since its text is needed only once. */
static td_status read_list(const td_model *model, const char *key, size_t min_count,
                           read_item_fn *read_item, void *state, td_error *err)
{
    td_meta meta = {.only_key = td_text_of(key)};
    td_status status = td_model_read_meta(&meta, model, err);
    const char *text = td_meta_find(&meta, key);
    td_buffer_free(&meta.value);
    if (status == TD_OK)
        status = !text              ? fail_list(key, "is absent", err)
                 : meta.is_repaired ? fail_list(key, "holds text that is not UTF-8", err)
                                    : read_items(text, key, min_count, read_item, state, err);
    td_meta_free(&meta);
    return status;
}

static td_status read_token(void *state, td_json_reader *json, size_t index, td_error *err)
{
    (void)index;
    td_vocabulary *v = state;
    td_text text = td_json_read_string(json);
    td_token token = {(uint32_t)v->texts.length, (uint32_t)text.length, 0, TD_TOKEN_NORMAL};
    td_buffer_append(&v->list, &token, sizeof token);
    td_buffer_append(&v->texts, text.data, text.length);
    return v->list.failed || v->texts.failed ? td_fail_memory(err) : TD_OK;
}

static double read_number(td_json_reader *json)
{
    td_json_token token = td_json_read_token(json);
    if (token != TD_JSON_INTEGER && token != TD_JSON_REAL)
        td_json_expected(json, "a number");
    return strtod(td_buffer_text(&json->text), NULL);
}

static td_status read_type(void *state, td_json_reader *json, size_t id, td_error *err)
{
    td_vocabulary *v = state;
    double type = read_number(json);
    if (type < TD_TOKEN_NORMAL || type > TD_TOKEN_BYTE)
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "token %zu has the unknown token_type %g; convert the model again", id,
                       type);
    if (id < v->count)
        v->tokens[id].type = (td_token_type)type;
    return TD_OK;
}

static td_status read_score(void *state, td_json_reader *json, size_t id, td_error *err)
{
    (void)err;
    td_vocabulary *v = state;
    double score = read_number(json);
    if (id < v->count)
        v->tokens[id].score = (float)score;
    return TD_OK;
}

td_status td_vocabulary_read(td_vocabulary *v, const td_gguf_outline *outline, bool has_scores,
                             td_error *err)
{
    static const char tokens_key[] = "tokenizer.ggml.tokens";
    *v = (td_vocabulary){.model = outline->set->model};
    TD_TRY(read_list(v->model, tokens_key, 1, read_token, v, err));
    v->tokens = TD_ITEMS(&v->list, td_token);
    /* Ollama keeps Gemma's token for images, which has no row. */
    size_t count = TD_ITEM_COUNT(&v->list, td_token);
    v->count = (uint32_t)td_min(count, outline->sizes[TD_SIZE_VOCABULARY]);
    if (v->count < count && !outline->is_ollamas &&
        !(outline->architecture->traits & TD_GGUF_GEMMA))
        return fail_list(tokens_key, "has more tokens than token_embd has rows", err);
    TD_TRY(read_list(v->model, "tokenizer.ggml.token_type", v->count, read_type, v, err));
    return has_scores ? read_list(v->model, "tokenizer.ggml.scores", v->count, read_score, v, err)
                      : TD_OK;
}

void td_vocabulary_free(td_vocabulary *v)
{
    td_buffer_free(&v->texts);
    td_buffer_free(&v->list);
    free(v->slots);
}

/* ---- Finding ---- */

/* The slot that holds the text, or the empty one where it belongs. */
static uint32_t *slot_of(const td_vocabulary *v, td_text text)
{
    uint64_t hash = v->seed;
    for (size_t i = 0; i < text.length; i++) {
        hash = (hash ^ (uint8_t)text.data[i]) * UINT64_C(0x9E3779B97F4A7C15);
        hash ^= hash >> 32;
    }
    for (;; hash++) {
        uint32_t *slot = &v->slots[hash & v->slot_mask];
        if (!*slot || td_text_compare(td_token_text(v, *slot - 1), text) == 0)
            return slot;
    }
}

int64_t td_vocabulary_find(const td_vocabulary *v, td_text text)
{
    return (int64_t)*slot_of(v, text) - 1;
}

td_status td_vocabulary_index(td_vocabulary *v, td_error *err)
{
    while (v->slot_mask < 2 * v->count)
        v->slot_mask = 2 * v->slot_mask + 1;
    if (!(v->slots = calloc((size_t)v->slot_mask + 1, sizeof *v->slots)))
        return td_fail_memory(err);
    v->seed = (uintptr_t)v->slots ^ td_now_ms(); /* so that no file can be made to collide */
    for (uint32_t id = 0; id < v->count; id++) {
        if (v->tokens[id].type == TD_TOKEN_PADDING)
            continue;
        uint32_t *slot = slot_of(v, td_token_text(v, id));
        if (*slot)
            return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                           "tokens %" PRIu32 " and %" PRIu32 " are both '%.*s', and tokenizer.json "
                           "can hold only one",
                           *slot - 1, id, TD_SHOW(td_token_text(v, id)));
        *slot = id + 1;
    }
    return TD_OK;
}

/* ---- Writing ---- */

/* Several times as fast as making a jansson string of each. The text is UTF-8. */
static void append_string(td_buffer *out, const char *before, td_text text)
{
    td_buffer_puts(out, before);
    td_buffer_puts(out, "\"");
    for (size_t i = 0; i < text.length; i++) {
        unsigned char c = (unsigned char)text.data[i];
        if (c < ' ' || c == '"' || c == '\\')
            td_buffer_printf(out, "\\u%04x", c);
        else
            td_buffer_append(out, &c, 1);
    }
    td_buffer_puts(out, "\"");
}

/* Before the first item, the text ends in the list's or the object's bracket. */
static const char *separator(const td_buffer *out)
{
    return out->length && strchr("[{", out->data[out->length - 1]) ? "\n" : ",\n";
}

void td_vocabulary_append(td_buffer *out, const td_vocabulary *v)
{
    td_buffer_puts(out, "{");
    for (uint32_t id = 0; id < v->count; id++) {
        if (v->tokens[id].type == TD_TOKEN_PADDING)
            continue;
        append_string(out, separator(out), td_token_text(v, id));
        td_buffer_puts(out, ":");
        td_buffer_put_u64(out, id);
    }
    td_buffer_puts(out, "}");
}

static void append_merge(td_buffer *out, td_text left, td_text right)
{
    td_buffer_puts(out, separator(out));
    append_string(out, "[", left);
    append_string(out, ",", right);
    td_buffer_puts(out, "]");
}

typedef struct merging {
    td_buffer *out, joined;
    const td_vocabulary *vocabulary;
} merging;

static td_status copy_merge(void *state, td_json_reader *json, size_t index, td_error *err)
{
    merging *m = state;
    td_text merge = td_json_read_string(json), left, right = merge;
    if (td_text_next(&left, &right, ' ') && right.data) {
        td_buffer_truncate(&m->joined, 0);
        td_buffer_append(&m->joined, left.data, left.length);
        td_buffer_append(&m->joined, right.data, right.length);
        TD_TRY(td_buffer_check(&m->joined, err));
        append_merge(m->out, left, right);
        if (td_vocabulary_find(m->vocabulary, left) >= 0 &&
            td_vocabulary_find(m->vocabulary, right) >= 0 &&
            td_vocabulary_find(m->vocabulary, td_text_in(&m->joined)) >= 0)
            return TD_OK;
    }
    return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                   "merge %zu, '%.*s', does not join two tokens into a third; convert the model "
                   "again",
                   index, TD_SHOW(merge));
}

td_status td_append_stored_merges(td_buffer *out, const td_vocabulary *v, td_error *err)
{
    merging m = {out, .vocabulary = v};
    td_buffer_puts(out, "[");
    td_status status = read_list(v->model, "tokenizer.ggml.merges", 0, copy_merge, &m, err);
    td_buffer_puts(out, "]");
    td_buffer_free(&m.joined);
    return status;
}

typedef struct ranked {
    float score;
    uint32_t id;
} ranked;

static int rank_order(const void *left, const void *right)
{
    const ranked *a = left, *b = right;
    return a->score != b->score ? (a->score < b->score ? 1 : -1)
                                : (a->id > b->id) - (a->id < b->id);
}

/* Each way to make the token from two others, by the id of the left one. */
static void append_cuts(td_buffer *out, const td_vocabulary *v, td_text token)
{
    ranked lefts[MAX_CUT_BYTES];
    size_t count = 0;
    for (size_t at = 1; at < token.length; at++) {
        bool is_inside_character = (token.data[at] & 0xC0) == 0x80;
        int64_t left = is_inside_character ? -1 : td_vocabulary_find(v, (td_text){token.data, at});
        if (left >= 0 && td_vocabulary_find(v, (td_text){token.data + at, token.length - at}) >= 0)
            lefts[count++] = (ranked){0, (uint32_t)left};
    }
    qsort(lefts, count, sizeof *lefts, rank_order);
    for (size_t i = 0; i < count; i++) {
        size_t at = v->tokens[lefts[i].id].length;
        append_merge(out, (td_text){token.data, at}, (td_text){token.data + at, token.length - at});
    }
}

static td_status append_ranked(td_buffer *out, const td_vocabulary *v, const ranked *ranks,
                               size_t count, const td_cancel *cancel, td_error *err)
{
    enum { TOKENS_PER_CHECK = 1024 };
    if (!count || (count > 1 && ranks[0].score == ranks[count - 1].score))
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "its tokenizer.ggml.scores are all equal, so the order of merges is lost; "
                       "convert the model again with its tokenizer.model beside it");
    uint64_t max_bytes = max_text_bytes(v->model);
    td_buffer_puts(out, "[");
    for (size_t i = 0; i < count; i++) {
        td_text token = td_token_text(v, ranks[i].id);
        if (token.length > MAX_CUT_BYTES || out->length > max_bytes)
            return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                           "its tokens are too long to be listed as merges, from token %" PRIu32
                           " on",
                           ranks[i].id);
        if (i % TOKENS_PER_CHECK == 0)
            TD_TRY(td_check_cancelled(cancel, err));
        append_cuts(out, v, token);
    }
    td_buffer_puts(out, "]");
    return TD_OK;
}

td_status td_append_scored_merges(td_buffer *out, const td_vocabulary *v, const td_cancel *cancel,
                                  td_error *err)
{
    ranked *ranks = malloc(v->count * sizeof *ranks);
    if (!ranks)
        return td_fail_memory(err);
    size_t count = 0;
    for (uint32_t id = 0; id < v->count; id++)
        if (v->tokens[id].type == TD_TOKEN_NORMAL)
            ranks[count++] = (ranked){v->tokens[id].score, id};
    qsort(ranks, count, sizeof *ranks, rank_order);
    td_status status = append_ranked(out, v, ranks, count, cancel, err);
    free(ranks);
    return status;
}
