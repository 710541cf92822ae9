/* A GGUF's tokenizer as tokenizer.json, tokenizer_config.json and generation_config.json. */
#include <stdio.h>

#include "core/form/gguf.h"
#include "core/form/gguf_vocabulary.h"
#include "core/json/json.h"
#include "core/json/parse.h"
#include "core/model/side_json.h"

#define SPACE_MARK "\xE2\x96\x81" /* U+2581, which SentencePiece puts for a space */

/* ---- How byte-level tokenizers split text. The patterns are Meta's, Qwen's and Mistral's. ---- */

#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define WORDS_AND(digits)                                       \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|" LEAD "\\p{L}+|" digits "| " \
    "?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" SPACES
#define TEKKEN                                     \
    LEAD UPPER "*" LOWER "+|" LEAD UPPER "+" LOWER \
               "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES

typedef struct splitter {
    const char *names;   /* values of tokenizer.ggml.pre */
    const char *pattern; /* NULL for GPT-2's, which ByteLevel has built in */
    bool splits_digits, is_nfc, ignores_merges, adds_bos;
} splitter;

static const splitter splitters[] = {
    {.names = "gpt-2"},
    {"smollm", .splits_digits = true},
    {"llama-bpe llama3 llama-v3", WORDS_AND("\\p{N}{1,3}"), .ignores_merges = true,
     .adds_bos = true},
    {"dbrx smaug-bpe", .pattern = WORDS_AND("\\p{N}{1,3}")},
    {"qwen2 deepseek-r1-qwen", WORDS_AND("\\p{N}"), .is_nfc = true},
    {"tekken", TEKKEN, .ignores_merges = true, .adds_bos = true},
};

static const char harmless_keys[] =
    "*_token_id=* *_token_ids=* add_*_token=* token_type_count=* pre=* tokens=* token_type=* "
    "scores=* merges=* add_space_prefix=false remove_extra_whitespaces=false";

/* Conversion keeps only one EOS. llama.cpp also ends a turn at these. */
static const char *const ends_of_turn[] = {"<end_of_turn>",  "<|eot_id|>", "<|eom_id|>",
                                           "<|im_end|>",     "<|end|>",    "<|endoftext|>",
                                           "<|end_of_text|>"};

enum { BOS, EOS, UNK, PAD, ROLE_COUNT };

static const struct {
    const char *key, *name;
} roles[ROLE_COUNT] = {{"bos_token_id", "bos_token"},
                       {"eos_token_id", "eos_token"},
                       {"unknown_token_id", "unk_token"},
                       {"padding_token_id", "pad_token"}};

typedef struct tokenizer {
    const td_context *context;
    td_gguf_outline outline;
    td_gguf_keys keys; /* under tokenizer.ggml. */
    td_vocabulary vocabulary;
    const splitter *splitter; /* NULL for SentencePiece */
    int64_t ids[ROLE_COUNT];  /* or -1 */
    bool adds[EOS + 1], adds_space;
} tokenizer;

/* ---- Reading ---- */

static td_status find_splitter(tokenizer *t, td_error *err)
{
    enum { LLAMA3_EOT = 128009 };
    const td_vocabulary *v = &t->vocabulary;
    td_text pre = td_gguf_word(&t->keys, "pre", "default");
    if (td_text_is(pre, "default") && v->count > LLAMA3_EOT && /* as early Llama 3 files are */
        td_text_is(td_token_text(v, LLAMA3_EOT), "<|eot_id|>"))
        pre = td_text_of("llama-bpe");
    for (t->splitter = splitters; t->splitter < splitters + TD_COUNT(splitters); t->splitter++)
        for (td_text name, rest = td_text_of(t->splitter->names); td_text_next(&name, &rest, ' ');)
            if (td_text_compare(name, pre) == 0)
                return TD_OK;
    td_gguf_refuse_key(&t->keys, "pre", "so tensord does not know how its text is split");
    return td_gguf_keys_check(&t->keys, err);
}

/* Converters name padding "[PAD7]". Ollama's types it as user-defined, and old ones as unknown. */
static bool is_padding(const tokenizer *t, uint32_t id)
{
    td_text text = td_token_text(&t->vocabulary, id);
    td_token_type type = t->vocabulary.tokens[id].type;
    if (!text.length || (type == TD_TOKEN_UNUSED && t->splitter))
        return true;
    return type != TD_TOKEN_NORMAL && type != TD_TOKEN_CONTROL &&
           td_text_starts_with(text, td_text_of("[PAD")) && text.data[text.length - 1] == ']' &&
           td_parse_u64(&(uint64_t){0}, (td_text){text.data + 4, text.length - 5});
}

/* Ollama types SentencePiece's user-defined pieces as normal. They still have a score of +0, which
 * training gives to no merge: its first has -0. */
static bool was_user_defined(const tokenizer *t, const td_token *token)
{
    return t->outline.is_ollamas && !t->splitter && token->type == TD_TOKEN_NORMAL &&
           token->score == 0 && !signbit(token->score);
}

static void settle_types(tokenizer *t)
{
    td_vocabulary *v = &t->vocabulary;
    for (size_t role = 0; role < ROLE_COUNT; role++)
        t->ids[role] = td_gguf_token_id(&t->keys, roles[role].key, v->count);
    for (uint32_t id = 0; id < v->count; id++) {
        td_token *token = &v->tokens[id];
        if (is_padding(t, id))
            token->type = TD_TOKEN_PADDING;
        else if (was_user_defined(t, token))
            token->type = TD_TOKEN_USER_DEFINED;
        else if (token->type == TD_TOKEN_UNKNOWN && t->ids[UNK] < 0)
            t->ids[UNK] = id;
    }
    /* If a token with a role were left out, transformers would add it under another id. */
    for (size_t role = 0; role < ROLE_COUNT; role++)
        if (t->ids[role] >= 0 && v->tokens[t->ids[role]].type == TD_TOKEN_PADDING)
            v->tokens[t->ids[role]].type = TD_TOKEN_CONTROL;
}

static td_status read_tokenizer(tokenizer *t, td_text model, td_error *err)
{
    td_gguf_keys *keys = &t->keys;
    bool is_sentencepiece = td_text_is(model, "llama");
    if (!is_sentencepiece && !td_text_is(model, "gpt2"))
        td_gguf_refuse_key(keys, "model", "and only the tokenizers gpt2 and llama are translated");
    TD_TRY(td_gguf_keys_check(keys, err));
    TD_TRY(td_vocabulary_read(&t->vocabulary, &t->outline, is_sentencepiece, err));
    if (is_sentencepiece) /* Gemma adds no space, and Ollama does not say so */
        t->adds_space = td_gguf_flag(keys, "add_space_prefix",
                                     !(t->outline.architecture->traits & TD_GGUF_GEMMA));
    else
        TD_TRY(find_splitter(t, err));
    settle_types(t);

    bool usually_adds_bos = t->ids[BOS] >= 0 && (!t->splitter || t->splitter->adds_bos);
    t->adds[BOS] = td_gguf_flag(keys, "add_bos_token", usually_adds_bos);
    t->adds[EOS] = td_gguf_flag(keys, "add_eos_token", false);
    for (size_t role = BOS; role <= EOS; role++)
        if (t->adds[role] && t->ids[role] < 0)
            td_gguf_refuse_key(keys, roles[role].key, "but that token is to be added to all text");
    td_gguf_refuse_unread(keys, harmless_keys);
    TD_TRY(td_gguf_keys_check(keys, err));
    return td_vocabulary_index(&t->vocabulary, err);
}

/* ---- tokenizer.json ---- */

static json_t *text_of(const tokenizer *t, int64_t id)
{
    return id < 0 ? json_null() : td_json_text(td_token_text(&t->vocabulary, id));
}

static void append_added_tokens(td_buffer *out, const tokenizer *t)
{
    const char *separator = "\n";
    for (uint32_t id = 0; id < t->vocabulary.count; id++) {
        td_token_type type = t->vocabulary.tokens[id].type;
        if (type < TD_TOKEN_UNKNOWN || type > TD_TOKEN_USER_DEFINED)
            continue;
        /* A piece that still has its marks for spaces matches only text that has them too. */
        td_text text = td_token_text(&t->vocabulary, id);
        bool is_special = type != TD_TOKEN_USER_DEFINED;
        bool is_normalized = !is_special && !t->splitter && !t->adds_space &&
                             memmem(text.data, text.length, SPACE_MARK, strlen(SPACE_MARK));
        td_buffer_printf(out, "%s{\"id\":%" PRIu32 ",\"content\":", separator, id);
        td_json_append(out, text_of(t, id));
        td_buffer_printf(out,
                         ",\"single_word\":false,\"lstrip\":false,\"rstrip\":false,"
                         "\"normalized\":%s,\"special\":%s}",
                         is_normalized ? "true" : "false", is_special ? "true" : "false");
        separator = ",\n";
    }
}

#define BYTE_LEVEL "{\"type\":\"ByteLevel\",\"add_prefix_space\":false,\"trim_offsets\":false,"

static void append_byte_level_steps(td_buffer *out, const splitter *s)
{
    td_buffer_printf(out, "\"normalizer\":%s,\n", s->is_nfc ? "{\"type\":\"NFC\"}" : "null");
    td_buffer_puts(out, "\"pre_tokenizer\":{\"type\":\"Sequence\",\"pretokenizers\":[");
    if (s->splits_digits)
        td_buffer_puts(out, "{\"type\":\"Digits\",\"individual_digits\":true},");
    if (s->pattern) {
        td_buffer_puts(out, "{\"type\":\"Split\",\"pattern\":{\"Regex\":");
        td_json_append(out, json_string(s->pattern));
        td_buffer_puts(out, "},\"behavior\":\"Isolated\",\"invert\":false},");
    }
    td_buffer_printf(
        out, BYTE_LEVEL "\"use_regex\":%s}]},\n\"decoder\":" BYTE_LEVEL "\"use_regex\":true},\n",
        s->pattern ? "false" : "true");
}

static void append_sentencepiece_steps(td_buffer *out, bool adds_space)
{
    td_buffer_printf(
        out,
        "\"normalizer\":{\"type\":\"Sequence\",\"normalizers\":[%s"
        "{\"type\":\"Replace\",\"pattern\":{\"String\":\" \"},\"content\":\"" SPACE_MARK "\"}]},\n"
        "\"pre_tokenizer\":null,\n"
        "\"decoder\":{\"type\":\"Sequence\",\"decoders\":["
        "{\"type\":\"Replace\",\"pattern\":{\"String\":\"" SPACE_MARK "\"},\"content\":\" \"},"
        "{\"type\":\"ByteFallback\"},{\"type\":\"Fuse\"}%s]},\n",
        adds_space ? "{\"type\":\"Prepend\",\"prepend\":\"" SPACE_MARK "\"}," : "",
        adds_space ? ",{\"type\":\"Strip\",\"content\":\" \",\"start\":1,\"stop\":0}" : "");
}

static json_t *with_special(json_t *pieces, const tokenizer *t, size_t role, int type_id)
{
    if (!t->adds[role])
        return pieces;
    json_t *piece =
        td_json_with(json_pack("{si}", "type_id", type_id), "id", text_of(t, t->ids[role]));
    return td_json_push(pieces, td_json_with(json_object(), "SpecialToken", piece));
}

/* Adds the first or the second text of a pair, between BOS and EOS. */
static json_t *with_sequence(json_t *pieces, const tokenizer *t, int type_id)
{
    pieces = td_json_push(
        with_special(pieces, t, BOS, type_id),
        json_pack("{s{ss si}}", "Sequence", "id", type_id ? "B" : "A", "type_id", type_id));
    return with_special(pieces, t, EOS, type_id);
}

static void append_post_processor(td_buffer *out, const tokenizer *t)
{
    td_buffer_puts(out, "\"post_processor\":{\"type\":\"TemplateProcessing\",\"single\":");
    td_json_append(out, with_sequence(json_array(), t, 0));
    td_buffer_puts(out, ",\"pair\":");
    td_json_append(out, with_sequence(with_sequence(json_array(), t, 0), t, 1));
    td_buffer_puts(out, ",\"special_tokens\":{");
    for (size_t role = BOS; role <= EOS; role++) {
        int64_t id = t->ids[role];
        bool follows = role == EOS && t->adds[BOS];
        if (!t->adds[role] || (follows && id == t->ids[BOS]))
            continue;
        td_text text = td_token_text(&t->vocabulary, id);
        td_buffer_puts(out, follows ? "," : "");
        td_json_append(out, text_of(t, id));
        td_buffer_puts(out, ":");
        td_json_append(out, json_pack("{ss% s[I] s[s%]}", "id", text.data, text.length, "ids",
                                      (json_int_t)id, "tokens", text.data, text.length));
    }
    td_buffer_puts(out, "}},\n");
}

static td_status write_tokenizer(td_buffer *out, tokenizer *t, td_error *err)
{
    const splitter *s = t->splitter;
    td_buffer_puts(out, "{\"version\":\"1.0\",\"truncation\":null,\"padding\":null,\n"
                        "\"added_tokens\":[");
    append_added_tokens(out, t);
    td_buffer_puts(out, "],\n");
    if (s)
        append_byte_level_steps(out, s);
    else
        append_sentencepiece_steps(out, t->adds_space);
    append_post_processor(out, t);
    td_buffer_printf(out,
                     "\"model\":{\"type\":\"BPE\",\"dropout\":null,\"fuse_unk\":%s,"
                     "\"byte_fallback\":%s,\"ignore_merges\":%s,\"unk_token\":",
                     s ? "false" : "true", s ? "false" : "true",
                     s && s->ignores_merges ? "true" : "false");
    td_json_append(out, text_of(t, s ? -1 : t->ids[UNK]));
    td_buffer_puts(out, ",\n\"vocab\":");
    td_vocabulary_append(out, &t->vocabulary);
    td_buffer_puts(out, ",\n\"merges\":");
    TD_TRY(s ? td_append_stored_merges(out, &t->vocabulary, err)
             : td_append_scored_merges(out, &t->vocabulary, &t->context->cancel, err));
    td_buffer_puts(out, "}}\n");
    return TD_OK;
}

/* ---- The two configs ---- */

static td_status append_config(td_buffer *out, json_t *config, td_error *err)
{
    if (!config)
        return td_fail_memory(err);
    td_side_json_append(out, config);
    json_decref(config);
    return TD_OK;
}

/* Adds {name, template} to the list, if the key holds a chat template. */
static td_status add_template(json_t *list, const char *key, const char *text, td_error *err)
{
    static const char prefix[] = "tokenizer.chat_template.";
    bool is_named = td_starts_with(key, prefix);
    if (!is_named && strcmp(key, "tokenizer.chat_template") != 0)
        return TD_OK;
    if (text[0] != '"' || strcmp(text, "\"" TD_REDACTED "\"") == 0)
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "its key '%.200s' is not a string, or is named like a secret", key);
    json_t *value;
    TD_TRY(td_json_parse(&value, NULL, td_text_of(text), JSON_DECODE_ANY | JSON_ALLOW_NUL, SIZE_MAX,
                         err));
    json_t *item = json_pack("{ss}", "name", is_named ? key + strlen(prefix) : "default");
    return json_array_append_new(list, td_json_with(item, "template", value)) ? td_fail_memory(err)
                                                                              : TD_OK;
}

static td_status write_tokenizer_config(td_buffer *out, tokenizer *t, td_error *err)
{
    json_t *templates = json_array(), *values = t->keys.meta->values;
    for (void *at = json_object_iter(values); at; at = json_object_iter_next(values, at))
        if (add_template(templates, json_object_iter_key(at),
                         json_string_value(json_object_iter_value(at)), err) != TD_OK) {
            json_decref(templates);
            return err->code;
        }

    json_t *config = json_pack("{ss sb s[ss]}", "tokenizer_class", "PreTrainedTokenizerFast",
                               "clean_up_tokenization_spaces", false, "model_input_names",
                               "input_ids", "attention_mask");
    for (size_t role = 0; role < ROLE_COUNT; role++)
        config = td_json_with(config, roles[role].name, text_of(t, t->ids[role]));
    size_t count = json_array_size(templates);
    json_t *only = count == 1 && td_meta_find(t->keys.meta, "tokenizer.chat_template")
                       ? json_object_get(json_array_get(templates, 0), "template")
                       : NULL;
    if (count)
        config = td_json_with(config, "chat_template", json_incref(only ? only : templates));
    json_decref(templates);
    return append_config(out, config, err);
}

static json_t *with_id(json_t *list, int64_t id)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (json_integer_value(json_array_get(list, i)) == id)
            return list;
    return id < 0 ? list : td_json_push(list, json_integer(id));
}

static json_t *list_eos_ids(tokenizer *t)
{
    const td_vocabulary *v = &t->vocabulary;
    json_t *list = with_id(json_array(), t->ids[EOS]);
    const char *ollamas = td_gguf_key(&t->keys, "eos_token_ids");
    if (ollamas && ollamas[0] == '[') {
        uint64_t id;
        for (td_text item, rest = {ollamas + 1, strlen(ollamas) - 2};
             td_text_next(&item, &rest, ',');)
            if (td_parse_u64(&id, item) && id < v->count)
                list = with_id(list, (int64_t)id);
    }
    list = with_id(list, td_gguf_token_id(&t->keys, "eot_token_id", v->count));
    list = with_id(list, td_gguf_token_id(&t->keys, "eom_token_id", v->count));
    for (size_t i = 0; i < TD_COUNT(ends_of_turn); i++)
        list = with_id(list, td_vocabulary_find(v, td_text_of(ends_of_turn[i])));
    return list;
}

/* do_sample is not stored, but transformers will not save these settings without it. */
static json_t *with_sampling(json_t *config, td_gguf_keys *keys)
{
    static const char *const reals[][2] = {
        {"temp", "temperature"}, {"top_p", "top_p"}, {"min_p", "min_p"}};
    if (td_gguf_real(keys, "temp", 1) == 0)
        return config;
    size_t before = json_object_size(config);
    for (size_t i = 0; i < TD_COUNT(reals); i++)
        if (td_gguf_key(keys, reals[i][0]))
            config =
                td_json_with(config, reals[i][1], json_real(td_gguf_real(keys, reals[i][0], 0)));
    int64_t top_k = td_gguf_token_id(keys, "top_k", INT32_MAX); /* -1 there too means no limit */
    if (top_k >= 0)
        config = td_json_with(config, "top_k", json_integer(top_k));
    return json_object_size(config) > before ? td_json_with(config, "do_sample", json_true())
                                             : config;
}

static td_status write_generation_config(td_buffer *out, tokenizer *t, td_error *err)
{
    json_t *config = json_object(), *ends = list_eos_ids(t);
    if (t->ids[BOS] >= 0)
        config = td_json_with(config, "bos_token_id", json_integer(t->ids[BOS]));
    if (!ends || json_array_size(ends))
        config =
            td_json_with(config, "eos_token_id",
                         json_incref(json_array_size(ends) == 1 ? json_array_get(ends, 0) : ends));
    json_decref(ends);
    if (t->ids[PAD] >= 0)
        config = td_json_with(config, "pad_token_id", json_integer(t->ids[PAD]));
    td_gguf_keys sampling = {t->keys.meta, .prefix = "general.sampling."};
    TD_TRY(append_config(out, with_sampling(config, &sampling), err));
    return td_gguf_keys_check(&sampling, err);
}

/* ---- The plan ---- */

static td_status write_files(td_text_files *result, tokenizer *t, td_error *err)
{
    static const struct {
        const char *name;
        td_status (*write)(td_buffer *out, tokenizer *t, td_error *err);
    } writers[] = {{"generation_config.json", write_generation_config},
                   {"tokenizer.json", write_tokenizer},
                   {"tokenizer_config.json", write_tokenizer_config}};
    td_arena *arena = t->context->arena;
    td_text_file *files = td_arena_alloc(arena, TD_COUNT(writers) * sizeof *files);
    if (!files)
        return td_fail_memory(err);
    for (size_t i = 0; i < TD_COUNT(writers); i++) {
        td_buffer text = {0};
        if (writers[i].write(&text, t, err) != TD_OK) {
            td_buffer_free(&text);
            return err->code;
        }
        TD_TRY(td_arena_adopt(arena, &text, err));
        files[i] = (td_text_file){writers[i].name, td_text_in(&text)};
    }
    *result = (td_text_files){files, TD_COUNT(writers)};
    return TD_OK;
}

static td_status make_files(void *plan, const td_context *context, const void *model, td_error *err)
{
    tokenizer t = {.context = context};
    const td_tensor_set *set;
    TD_TRY(td_set_dequantized(&set, context, model, err));
    TD_TRY(td_gguf_outline_read(&t.outline, context, set, err));
    t.keys = (td_gguf_keys){t.outline.keys.meta, .prefix = "tokenizer.ggml."};
    td_text kind = td_gguf_word(&t.keys, "model", "none");
    if ((td_text_is(kind, "none") || td_text_is(kind, "no_vocab")) &&
        !td_gguf_key(&t.keys, "tokens"))
        return td_gguf_keys_check(&t.keys, err);
    if (t.keys.meta->is_repaired)
        return td_fail(err, TD_UNSUPPORTED_ARCHITECTURE,
                       "a token or a chat template is not UTF-8; convert the model again");

    td_status status = read_tokenizer(&t, kind, err);
    if (status == TD_OK)
        status = write_files(plan, &t, err);
    td_vocabulary_free(&t.vocabulary);
    return status;
}

static void hash_model(td_hash *hash, const void *model)
{
    td_hash_u64(hash, (uintptr_t)model);
}

static uint64_t files_memory(const void *model)
{
    return td_gguf_tokenizer_memory(model);
}

td_status td_gguf_side_files(const td_text_files **files, const td_context *context,
                             const td_model *model, td_error *err)
{
    static const td_plan_kind kind = {sizeof **files, hash_model, files_memory, make_files};
    const void *plan;
    TD_TRY(td_plan_get(&plan, context, &kind, model, err));
    *files = plan;
    return TD_OK;
}
