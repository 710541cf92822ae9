/* A GGUF's metadata keys under one prefix, such as "llama.". It remembers which were read, so that
 * the rest can be refused, and the first failure, so that callers check once. */
#pragma once

#include <math.h>

#include "core/array/tensor_set.h"

/* As fallbacks, these make a key required. */
#define TD_NO_COUNT UINT64_MAX
#define TD_NO_REAL ((double)NAN)

enum { TD_GGUF_MAX_READ_KEYS = 64 };

typedef struct td_gguf_keys {
    const td_meta *meta;
    const char *prefix;
    const char *read[TD_GGUF_MAX_READ_KEYS]; /* their values, as `meta` holds them */
    size_t read_count;
    td_error error;
} td_gguf_keys;

/* The value's JSON, or NULL. A long list is cut short: see td_meta. */
const char *td_gguf_key(td_gguf_keys *keys, const char *name);

/* A value of another type fails. A count is below 2^31, and is 1 after a failure. */
uint64_t td_gguf_count(td_gguf_keys *keys, const char *name, uint64_t fallback);
/* It is not negative. An F32 becomes its shortest decimal, so that 1e-5 is 1e-5 again. */
double td_gguf_real(td_gguf_keys *keys, const char *name, double fallback);
bool td_gguf_flag(td_gguf_keys *keys, const char *name, bool fallback);
/* A string that needs no escapes in JSON, such as a name. It is not terminated. */
td_text td_gguf_word(td_gguf_keys *keys, const char *name, const char *fallback);
/* A token's id; or -1 if it is absent or out of range, as llama.cpp has it. */
int64_t td_gguf_token_id(td_gguf_keys *keys, const char *name, uint64_t token_count);

/* Fails with "its key 'NAME' is VALUE, WHY". */
void td_gguf_refuse_key(td_gguf_keys *keys, const char *name, const char *why);
/* Refuses a key that was not read, unless NAME=JSON matches one of the globs. */
void td_gguf_refuse_unread(td_gguf_keys *keys, const char *harmless);

static inline td_status td_gguf_keys_check(const td_gguf_keys *keys, td_error *err)
{
    return keys->error.code == TD_OK ? TD_OK : (*err = keys->error).code;
}

double td_shortest_decimal(float value);
