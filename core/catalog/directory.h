/* A served directory as a whole: its models, its side files and the directories below it. One that
 * has none of these is not recorded. It lives as long as its snapshot. */
#pragma once

#include <sys/queue.h>

#include "core/model/model.h"

typedef struct td_directory {
    td_file self; /* named as in its parent */
    /* For a snapshot in a Hugging Face cache, the ref that led to it. Else its path is NULL. */
    td_file ref;
    const char *commit; /* of such a snapshot; else NULL */
    td_model **models;  /* broken ones too */
    size_t model_count;
    td_model *main; /* or NULL */
    /* If no sound model lists the side files, a model without tensors that does; else NULL. */
    td_model *side_files;
    bool is_repo;
    bool is_pipeline;   /* of diffusers: it has a model_index.json */
    bool is_part;       /* of the pipeline that its parent is: unet/, 2_Dense/ */
    bool needs_adapter; /* it is an Ollama model that runs with one, from another layer */
    SLIST_HEAD(td_directories, td_directory) children;
    SLIST_ENTRY(td_directory) sibling;

    /* These cover the directories below it too. */
    size_t file_count;      /* that td_repo_check looks at */
    const td_model *broken; /* the main weights of it or of a part, if they are broken; or NULL */
    /* Equal in two snapshots when it and everything below it would be listed the same. */
    char fingerprint[TD_TAG_DIGITS + 1];

    /* How long td_repo_check's last walk stays valid. Only that function changes these. */
    struct td_watch *watch;
    _Atomic uint64_t checked_until_ms, checked_at_events;
} td_directory;

/* How well a name fits a directory, best first. */
typedef enum td_claim {
    TD_CLAIM_WHOLE,
    TD_CLAIM_SHORTENED, /* it leaves out the start of the directory's path */
    TD_CLAIM_COPY,      /* a client has downloaded it from tensord into a served cache */
} td_claim;

/* A directory under a name that the Hub's clients can ask for: "name" or "org/name". A snapshot in
 * a Hugging Face cache is also "org/name@commit". */
typedef struct td_repo {
    const char *name;
    const td_directory *directory;
    td_claim claim;
} td_repo;
