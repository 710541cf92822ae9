/* The catalog at one moment. Immutable and reference-counted. */
#pragma once

#include "core/catalog/directory.h"

typedef struct td_alias {
    const char *name;
    td_model *model;
} td_alias;

/* A file that a scan has read. */
typedef struct td_known_file {
    const char *path;
    td_table *table;
    const struct td_root *claimed_by; /* under which it is part of a model, and not one itself */
    struct td_reading *reading; /* only in a survey: `table` stands in for what this will give */
    bool had_writer;            /* so the table may be out of date, whatever the stamp says */
} td_known_file;

typedef struct td_snapshot {
    atomic_uint references;
    td_model **models; /* by id */
    size_t model_count, broken_count;
    td_alias *aliases, *aliases_by_model;
    size_t alias_count;
    td_repo *repos_by_name; /* and then by claim */
    size_t repo_count;
    /* It may get better without an event: a model is held back, or a served directory is gone. */
    bool is_unsettled;
    void *known_files; /* a tsearch tree, by path */
    td_buffer repos;   /* td_repo */
    bool portable_revisions;
    td_buffer model_list, alias_list;
    td_buffer unlisted; /* td_model *: those that hold a directory's side files */
    td_arena arena;
} td_snapshot;

td_snapshot *td_snapshot_ref(td_snapshot *snapshot);
void td_snapshot_unref(td_snapshot *snapshot);

/* NULL when there is none. Models are borrowed from the snapshot. */
td_model *td_snapshot_model(const td_snapshot *snapshot, td_text id);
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
/* TD_MODEL_NOT_FOUND, with the nearest names. */
td_status td_repo_fail_missing(const td_snapshot *snapshot, td_text name, td_error *err);

/* ---- For the scan that fills it ---- */

td_snapshot *td_snapshot_new(void);
td_known_file *td_snapshot_known_file(const td_snapshot *snapshot, const char *path);
/* These take over the caller's reference, even when they fail. */
td_status td_snapshot_add_file(td_known_file **known, td_snapshot *snapshot, td_table *table,
                               td_error *err);
td_status td_snapshot_add_model(td_snapshot *snapshot, td_model *model, td_error *err);
td_status td_snapshot_add_unlisted(td_snapshot *snapshot, td_model *model, td_error *err);
/* The alias is prefix + name. A failure shows in td_snapshot_seal. */
void td_snapshot_add_alias(td_snapshot *snapshot, td_model *model, td_text prefix,
                           const char *name);
/* Sorts it for lookups. Of two models with one id, the first that was added stays. */
td_status td_snapshot_seal(td_snapshot *snapshot, td_error *err);
