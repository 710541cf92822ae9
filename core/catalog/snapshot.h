/* The catalog at one moment. Immutable and reference-counted. */
#pragma once

#include "core/catalog/section.h"

typedef struct td_alias {
    const char *name;
    td_model *model;
    bool is_pin; /* such as org/name@v1. These are many, so they are not listed or suggested */
} td_alias;

/* A section's place in a snapshot. The sections below it follow it in the array. */
typedef struct td_section_node {
    td_section *section; /* a reference */
    size_t descendants;
    const td_directory *directory; /* this snapshot's copy of the section's; or NULL */
} td_section_node;

/* A TD_FOUND_REPO of the node's section. It is a repo only if its directory says so. */
static inline td_repo td_found_repo(const td_section_node *node, const td_finding *found)
{
    td_repo repo = *found->repo;
    if (repo.directory == node->section->directory)
        repo.directory = node->directory;
    return repo;
}

typedef struct td_snapshot {
    atomic_uint references;
    td_model **models; /* by id */
    size_t model_count, broken_count;
    td_alias *aliases, *aliases_by_model;
    size_t alias_count;
    td_repo *repos_by_name; /* and then by claim */
    size_t repo_count;
    const td_repo **model_repos; /* for each of `models`, its entry there, or NULL */
    bool is_unsettled; /* some section is: a model is held back, or a served directory is gone */
    bool portable_revisions;
    td_buffer sections; /* td_section_node */
    td_buffer repos;    /* td_repo, in the order in which they were found */
    td_arena arena;
} td_snapshot;

td_snapshot *td_snapshot_ref(td_snapshot *snapshot);
void td_snapshot_unref(td_snapshot *snapshot);

/* NULL when there is none. Models are borrowed from the snapshot. */
td_model *td_snapshot_model(const td_snapshot *snapshot, td_text id);
/* False if the snapshot does not list the model. */
bool td_snapshot_index_of(size_t *at, const td_snapshot *snapshot, const td_model *model);
bool td_snapshot_has_alias(const td_snapshot *snapshot, td_text name);
/* By id, else by alias. A failure lists the candidates, or the nearest names. */
td_status td_snapshot_resolve(td_model **model, const td_snapshot *snapshot, td_text name,
                              td_error *err);
/* Returns how many there are from *aliases on. */
size_t td_snapshot_aliases_of(const td_alias **aliases, const td_snapshot *snapshot,
                              const td_model *model);

/* By the name that a client of the Hub asks for. *found is NULL when there is none. Fails when the
 * name fits several. */
td_status td_repo_find(const td_repo **found, const td_snapshot *snapshot, td_text name,
                       td_error *err);
/* Walks through a repo's commits and refs, in the order of their names, from NULL to NULL. */
const td_repo *td_repo_next_pin(const td_snapshot *snapshot, td_text name, const td_repo *last);
/* The repo that offers a model's files; or NULL. It has a pin unless main shows them. */
const td_repo *td_repo_of(const td_snapshot *snapshot, const td_model *model);
/* TD_MODEL_NOT_FOUND, with the nearest names. */
td_status td_repo_fail_missing(const td_snapshot *snapshot, td_text name, td_error *err);

/* ---- For the scan that fills it ---- */

td_snapshot *td_snapshot_new(void);
/* Takes over the reference, even when it fails. */
td_status td_snapshot_add_section(td_snapshot *snapshot, td_section *section, td_error *err);
/* Completes the node at this index, once the sections below it have been added. `directory` is
 * this snapshot's copy of the section's, with all its children. */
void td_snapshot_end_section(td_snapshot *snapshot, size_t at, const td_directory *directory);
/* Indexes the models and aliases. Of two models with one id, the first stays. */
td_status td_snapshot_seal(td_snapshot *snapshot, td_error *err);
