/* All repos as one flat space of keys, as S3 has it: "REPO/PATH", or "REPO@REVISION/PATH". A repo's
 * name has one or two parts, and a key belongs to the longer name that exists. */
#pragma once

#include "core/hub/resolve.h"

typedef struct td_object {
    const td_revision *revision;
    const td_repo_entry *entry;
} td_object;

/* `source` has the context, the snapshot and `thorough`. TD_MODEL_NOT_FOUND or TD_FILE_NOT_FOUND:
 * there is no such key. */
td_status td_bucket_find(td_object *object, const td_repo_query *source, td_text key,
                         td_error *err);

typedef struct td_bucket_item {
    td_text key;      /* terminated */
    td_object object; /* zeroed for a common prefix, which stands for the keys that begin with it */
} td_bucket_item;

typedef struct td_bucket_query {
    td_text prefix, delimiter, after; /* each may be empty, but not NULL */
    size_t limit;
} td_bucket_query;

/* Appends up to `limit` items, in byte order, in time that follows their number. A repo's other
 * revisions and other names are listed only under a prefix that spells them out. So is the error of
 * a broken repo, which is otherwise left out, and that of a revision that a repo lacks. */
td_status td_bucket_list(td_buffer *items, const td_repo_query *source,
                         const td_bucket_query *query, td_error *err);
