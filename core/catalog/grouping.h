/* Groups the files of an ordinary directory into models. layout_plain.c runs each pass over all the
 * entries in turn, and a file that one pass takes is left alone by the later ones. */
#pragma once

#include "core/catalog/scan.h"

/* For the directory's own alias. */
typedef struct td_candidate {
    td_model *model;
    unsigned preference;
    bool has_weights; /* false for an archive, or an index whose shards were never fetched */
} td_candidate;

typedef struct td_scale_file {
    td_text owner; /* as td_scale_file_owner gives it; first, as the key */
    const char *name;
} td_scale_file;

typedef struct td_grouping {
    td_scan *scan;
    td_place *place;
    td_folder *folder;
    bool *taken;              /* for each entry: some model has dealt with it */
    const char **stale_index; /* for each entry: an outdated index of the same stem, or NULL */
    td_buffer side_files;     /* const td_entry * */
    td_buffer scale_files;    /* td_scale_file, by owner */
    td_buffer candidates;     /* td_candidate */
    td_directory contents;
} td_grouping;

td_status td_group_find_scale_files(td_grouping *g, td_error *err);
/* Whether it may be weights, and is part of no model yet. */
bool td_group_is_free(const td_grouping *g, const td_entry *entry);
/* False when the user named only other files of this directory. */
bool td_group_wants(const td_grouping *g, const char *name);
void td_group_take(td_grouping *g, const char *name);
/* Takes the file too. */
td_status td_group_add_weights(td_grouping *g, td_draft *draft, const char *name, td_error *err);
void td_group_add_side_files(const td_grouping *g, td_draft *draft, bool has_weights);
/* Completes and lists the draft of the entry file `name`, unless filling it failed. Frees it. */
td_status td_group_list(td_grouping *g, td_draft *draft, const char *name, td_status filled,
                        td_error *err);

/* Lists the model whose entry file this is, if it is of the pass's sort. */
typedef td_status td_pass_fn(td_grouping *g, const td_entry *entry, td_error *err);

td_pass_fn td_group_index, td_group_shard_set;                    /* grouping_shards.c */
td_pass_fn td_group_single_with_externals, td_group_other_single; /* grouping_singles.c */
