/* What a model is, judged by the names and shapes of its tensors. */
#pragma once

#include "core/formats/table.h"

/* Zeroed for a model that cannot be read. */
typedef struct td_kind {
    const char *name;   /* "lora:flux", "vae", "unknown" */
    const char *family; /* "flux", or "llm"; NULL for a kind that has none */
    const char *why;
    uint64_t layers, width, vocabulary; /* of a language model; 0 where they cannot be told */
    bool is_delta;
    bool is_declared; /* the family comes from the metadata, not the tensors */
} td_kind;

/* The tensors are sorted by name. `declared` is the modelspec.architecture, or NULL; it is used
 * only for a delta whose tensors show no family. Strings are constants or lie in the arena, which
 * is marked as failed if memory runs out. */
void td_classify(td_kind *kind, const td_tensor *tensors, size_t count, const char *declared,
                 td_arena *arena);

/* "tensors", "metadata", or NULL when nothing was recognised. */
const char *td_kind_source(const td_kind *kind);

/* `glob` is a kind, or a pattern such as "lora:*". */
bool td_kind_matches(const td_kind *kind, const char *glob);

/* Reads a family, or a kind, as a user wrote it, and gives it as the kind of a base: "flux",
 * "flux-checkpoint" and "lora:flux" all have the family "flux". `name` is borrowed from `text`. */
td_status td_kind_parse(td_kind *kind, const char *text, td_error *err);
