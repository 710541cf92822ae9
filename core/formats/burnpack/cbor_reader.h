/* Looks things up in CBOR without building a tree, which would need many times the input's size,
 * and would trust its lengths. libcbor's streaming decoder reads each item's head. */
#pragma once

#include "core/base/text.h"

typedef enum td_cbor_type {
    TD_CBOR_ABSENT,
    TD_CBOR_UINT,
    TD_CBOR_NEGATIVE, /* -1 - number */
    TD_CBOR_FLOAT,
    TD_CBOR_BOOL,
    TD_CBOR_NULL,
    TD_CBOR_TEXT,
    TD_CBOR_BYTES,
    TD_CBOR_ARRAY,
    TD_CBOR_MAP,
    TD_CBOR_TAG,
    TD_CBOR_BREAK,
    /* Errors: */
    TD_CBOR_MALFORMED,
    TD_CBOR_CUT_SHORT,
    TD_CBOR_TOO_DEEP,
} td_cbor_type;

typedef struct td_cbor {
    td_cbor_type type;
    bool is_indefinite;
    uint64_t number; /* for an array or map, how many items are left: a pair is two */
    double real;
    td_text text; /* empty unless it is text */
    td_text rest; /* the document after its head */
} td_cbor;

/* The document's first item, or the first error anywhere within it. The other functions rely on
 * this check, and treat an item of the wrong type as empty. */
td_cbor td_cbor_open(td_text document);

/* Reads the next pair, and removes it from *map. */
bool td_cbor_next_pair(td_cbor *key, td_cbor *value, td_cbor *map);

/* TD_CBOR_ABSENT without the key, and TD_CBOR_MALFORMED if the map has it twice. */
td_cbor td_cbor_get(td_cbor map, const char *key);
/* Reads an array of unsigned integers. *count may be more than there was room for. */
bool td_cbor_read_uints(uint64_t *values, size_t *count, size_t room, td_cbor array);
/* An enum as serde writes it, "Name" or {"Name": payload}. The name is empty for anything else. */
td_text td_cbor_variant(td_cbor *payload, td_cbor item);

/* Byte strings are reported as null, and pairs whose key is not text are left out. */
void td_cbor_report(td_meta *out, td_cbor item);
