/* A GGUF's tokens and their merges. A vocabulary is too large for a JSON tree, so it is read as a
 * stream and written as text. */
#pragma once

#include "core/form/gguf_outline.h"

/* The numbers are those of tokenizer.ggml.token_type. */
typedef enum td_token_type {
    TD_TOKEN_PADDING, /* it only fills the list up to the embedding's rows, and is left out */
    TD_TOKEN_NORMAL,
    TD_TOKEN_UNKNOWN,
    TD_TOKEN_CONTROL,
    TD_TOKEN_USER_DEFINED,
    TD_TOKEN_UNUSED,
    TD_TOKEN_BYTE,
} td_token_type;

typedef struct td_token {
    uint32_t start, length; /* in the vocabulary's `texts` */
    float score;
    td_token_type type;
} td_token;

typedef struct td_vocabulary {
    const td_model *model;
    td_buffer texts, list; /* the second holds `tokens` */
    td_token *tokens;      /* by id */
    uint32_t count;
    uint32_t *slots, slot_mask; /* a hash table of 1 + id */
    uint64_t seed;
} td_vocabulary;

/* Reads the tokens with their types and, if asked, scores. Free it even after a failure. */
td_status td_vocabulary_read(td_vocabulary *vocabulary, const td_gguf_outline *outline,
                             bool has_scores, td_error *err);
/* Once the types are final, makes the tokens that are not padding findable. */
td_status td_vocabulary_index(td_vocabulary *vocabulary, td_error *err);
void td_vocabulary_free(td_vocabulary *vocabulary);

/* The id, or -1. */
int64_t td_vocabulary_find(const td_vocabulary *vocabulary, td_text text);

static inline td_text td_token_text(const td_vocabulary *vocabulary, int64_t id)
{
    const td_token *token = &vocabulary->tokens[id];
    return (td_text){td_buffer_text(&vocabulary->texts) + token->start, token->length};
}

/* These append the values of "vocab" and "merges" in tokenizer.json. */
void td_vocabulary_append(td_buffer *out, const td_vocabulary *vocabulary);
td_status td_append_stored_merges(td_buffer *out, const td_vocabulary *vocabulary, td_error *err);
/* SentencePiece has no list of merges: it joins the two neighbours that make the best token. */
td_status td_append_scored_merges(td_buffer *out, const td_vocabulary *vocabulary,
                                  const td_cancel *cancel, td_error *err);

/* About the most memory that making the tokenizer's files takes. */
uint64_t td_gguf_tokenizer_memory(const td_model *model);
