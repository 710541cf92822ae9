/* Which directories are repos, and what they are called. */
#pragma once

#include "core/catalog/scan.h"

/* *found is NULL when there is none. Fails when the name fits several. */
td_status td_repo_find(const td_repo **found, const td_snapshot *snapshot, td_text name,
                       td_error *err);
/* TD_MODEL_NOT_FOUND, with the nearest names. */
td_status td_repo_fail_missing(const td_snapshot *snapshot, td_text name, td_error *err);

/* ---- For layouts ---- */

/* Called once the place's subdirectories are done. `contents` has the models and side files. */
td_status td_scan_record(td_scan *scan, td_place *place, const td_directory *contents,
                         td_error *err);
/* `name` is whole: it has the place's prefix already. */
td_status td_scan_name_repo(td_scan *scan, const td_place *place, const td_directory *directory,
                            const char *name, td_error *err);
