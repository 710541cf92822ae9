#include "core/form/gguf_keys.h"

#include <assert.h>
#include <float.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_KEY_BYTES = 256 };

static const char *find(const td_gguf_keys *keys, const char *name)
{
    char key[MAX_KEY_BYTES];
    snprintf(key, sizeof key, "%s%s", keys->prefix, name);
    return td_meta_find(keys->meta, key);
}

static bool was_read(const td_gguf_keys *keys, const char *value)
{
    for (size_t i = 0; i < keys->read_count; i++)
        if (keys->read[i] == value)
            return true;
    return false;
}

const char *td_gguf_key(td_gguf_keys *keys, const char *name)
{
    const char *value = find(keys, name);
    if (value && !was_read(keys, value)) {
        assert(keys->read_count < TD_GGUF_MAX_READ_KEYS);
        keys->read[keys->read_count++] = value;
    }
    return value;
}

void td_gguf_refuse_key(td_gguf_keys *keys, const char *name, const char *why)
{
    const char *value = find(keys, name);
    if (keys->error.code == TD_OK)
        keys->error.code =
            td_fail(&keys->error, TD_UNSUPPORTED_ARCHITECTURE, "its key '%s%.200s' is %.100s, %s",
                    keys->prefix, name, value ? value : "absent", why);
}

void td_gguf_refuse_unread(td_gguf_keys *keys, const char *harmless)
{
    json_t *values = keys->meta->values;
    for (void *at = json_object_iter(values); at; at = json_object_iter_next(values, at)) {
        const char *key = json_object_iter_key(at);
        const char *value = json_string_value(json_object_iter_value(at));
        if (!td_starts_with(key, keys->prefix) || was_read(keys, value))
            continue;
        char setting[MAX_KEY_BYTES];
        key += strlen(keys->prefix);
        snprintf(setting, sizeof setting, "%.200s=%.40s", key, value);
        if (!td_matches_any(setting, harmless))
            td_gguf_refuse_key(keys, key, "which may change the output and is not translated");
    }
}

uint64_t td_gguf_count(td_gguf_keys *keys, const char *name, uint64_t fallback)
{
    const char *text = td_gguf_key(keys, name);
    uint64_t count = fallback;
    if ((!text || td_parse_u64(&count, td_text_of(text))) && count <= INT32_MAX)
        return count;
    td_gguf_refuse_key(keys, name, "and must be one whole number");
    return 1;
}

double td_shortest_decimal(float value)
{
    char text[32];
    for (int digits = 1; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, (double)value);
        if (strtof(text, NULL) == value)
            break;
    }
    return strtod(text, NULL);
}

double td_gguf_real(td_gguf_keys *keys, const char *name, double fallback)
{
    const char *text = td_gguf_key(keys, name);
    char *end = NULL;
    double value = text ? strtod(text, &end) : fallback;
    if (value >= 0 && value <= (double)FLT_MAX && !(end && *end))
        return (double)(float)value == value ? td_shortest_decimal((float)value) : value;
    td_gguf_refuse_key(keys, name, "and must be one number, not negative");
    return 1;
}

bool td_gguf_flag(td_gguf_keys *keys, const char *name, bool fallback)
{
    const char *text = td_gguf_key(keys, name);
    if (text && !td_matches_any(text, "true false"))
        td_gguf_refuse_key(keys, name, "and must be true or false");
    return text ? text[0] == 't' : fallback;
}

td_text td_gguf_word(td_gguf_keys *keys, const char *name, const char *fallback)
{
    const char *text = td_gguf_key(keys, name);
    if (text && text[0] == '"')
        return (td_text){text + 1, strlen(text) - 2};
    if (text || !fallback)
        td_gguf_refuse_key(keys, name, "and must be a string");
    return td_text_of(fallback ? fallback : "");
}

int64_t td_gguf_token_id(td_gguf_keys *keys, const char *name, uint64_t token_count)
{
    const char *text = td_gguf_key(keys, name);
    uint64_t id;
    return text && td_parse_u64(&id, td_text_of(text)) && id < token_count ? (int64_t)id : -1;
}
