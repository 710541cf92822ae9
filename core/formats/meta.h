/* Collects the metadata that importers report, as JSON text for each top-level key. Text, unlike a
 * tree, stays the size of its input and keeps every 64-bit integer. Secrets are redacted as
 * they arrive, so that nothing made from metadata can hold one. The public half is in
 * tensord_plugin.h; there, a NULL td_meta ignores everything. */
#pragma once

#include <jansson.h>

#include "core/base/secrets.h"
#include "core/formats/limits.h"
#include "core/formats/table.h"

enum {
    TD_META_LIST_HEAD = 64,
    TD_META_GROWTH = 8, /* about the memory for each byte of metadata in a file, while it is read */
};

typedef struct td_meta_level {
    size_t start; /* of this list or map in the value's text */
    uint64_t count;
    bool is_map, awaits_value;
    td_secrecy secrecy; /* by the keys that lead here */
} td_meta_level;

struct td_meta {
    /* With a key, only its value is kept, whole. Otherwise long lists become {length, head}. */
    td_text only_key;
    json_t *values; /* key -> a string that holds the value's JSON; the first of two keys wins */
    size_t total_bytes;

    td_buffer key, value, redacted;
    bool key_wanted;
    bool is_verbatim;   /* tokenizer text, which is not searched for secrets */
    bool is_repaired;   /* some such text was not UTF-8, and has U+FFFD instead */
    td_secrecy secrecy; /* of the next value */
    td_meta_level levels[TD_MAX_NESTING];
    size_t depth, ignored_depth;
    td_error error;
};

/* Starts from a td_meta that is zeroed but for only_key, and may be repeated for several files. */
td_status td_meta_read(td_meta *meta, const td_table *table, td_error *err);
void td_meta_free(td_meta *meta);
/* About how much memory it holds, which is also enough for any text made from it. */
uint64_t td_meta_memory(const td_meta *meta);

/* The value's JSON, or NULL. */
const char *td_meta_find(const td_meta *meta, const char *key);
/* Appends every key and value as one JSON object. */
void td_meta_append_raw(td_buffer *out, const td_meta *meta);
/* Appends the object of fields that formats spell in their own ways: name, author and so on. */
void td_meta_append_common(td_buffer *out, const td_meta *meta);
