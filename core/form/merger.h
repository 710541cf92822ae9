/* A merge while it is being planned: the base's entries, which each adapter in turn changes. */
#pragma once

#include "core/form/delta.h"

/* What one adapter may do to an entry only once. The bits below these are each a td_place. */
enum {
    TD_PATCHES_ALL_ROWS = (1 << (TD_PLACE_UNKNOWN + 1)) - 1,
    TD_REPLACES = TD_PATCHES_ALL_ROWS + 1,
    TD_SETS_TOKENS = TD_REPLACES << 1,
};

typedef struct td_changes {
    uint32_t loras;   /* a bit for each that has changed the entry */
    uint8_t own, all; /* what the present one has done to it, and what any has */
    bool has_dora;
    /* The present one has replaced it as PEFT's base_layer, or perhaps as a module to save. */
    bool is_base_layer, is_copy;
} td_changes;

typedef struct td_merger {
    const td_context *context;
    const td_model *base;
    const char *family; /* as in td_kind, of the entries */
    json_t *config;     /* the base's config.json; or NULL */

    /* These three go together, in the order of the names. */
    td_entry *entries;
    td_tensor *tensors; /* names and shapes, for the sites */
    td_changes *changes;
    size_t count;

    /* A language model's; or NULL. If they are tied, the head may be a copy that the base lacks. */
    td_entry *embedding, *head;
    bool is_tied, has_unknown_ties;
    bool has_own_head_tokens; /* that are not the embedding's */
    uint64_t vocabulary;      /* 0 unless an adapter has changed it */

    /* Read only if the adapter or the base is a GGUF. */
    bool has_heads;
    uint64_t heads[2];     /* of q and of k */
    char architecture[64]; /* of a GGUF */

    td_adapter adapter;
    uint32_t lora_bit;
    td_sites sites;
    td_reader reader;
} td_merger;

/* ---- merger.c ---- */

/* Fills in `tensors` from the entries as they now are. */
void td_merger_list(td_merger *m);
/* Does that, and indexes them. */
td_status td_merger_index(td_merger *m, td_error *err);
/* td_attach, which refuses whatever does not surely fit. */
td_status td_merger_attach(td_attachment *found, td_merger *m, const td_module *module,
                           td_error *err);
/* The entry whose name is the site's with this ending; or NULL. */
td_entry *td_merger_find(const td_merger *m, const td_site *site, const char *ending);
/* Records that the present adapter changes the entry in these ways, or refuses. */
td_status td_merger_claim(td_merger *m, const td_entry *entry, unsigned ways, bool is_dora,
                          td_error *err);
/* The entry's values, unless computing on them in F32 would lose some. */
td_status td_merger_values(const td_array **values, const td_merger *m, const td_entry *entry,
                           td_error *err);

bool td_is_token_table(const td_entry *entry);
td_status td_fail_shapes(const td_array *given, const td_entry *entry, td_error *err);

static inline bool td_has_gguf_name(td_text module)
{
    return td_text_starts_with(module, td_text_of("blk."));
}

/* ---- merge_whole.c ---- */

/* Whether the tensor replaces the base's, or some rows of it, and is no part of a delta. */
bool td_is_whole_tensor(const td_tensor *tensor);
td_status td_merge_whole_tensors(td_merger *m, td_error *err);

/* ---- merge_deltas.c ---- */

td_status td_merge_deltas(td_merger *m, const td_tensor *tensors, size_t count, td_error *err);
