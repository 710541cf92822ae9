/* Finds a repo by the name that a client of the Hub asks for. */
#pragma once

#include "core/catalog/snapshot.h"

/* *found is NULL when there is none. Fails when the name fits several. */
td_status td_repo_find(const td_repo **found, const td_snapshot *snapshot, td_text name,
                       td_error *err);
/* TD_MODEL_NOT_FOUND, with the nearest names. */
td_status td_repo_fail_missing(const td_snapshot *snapshot, td_text name, td_error *err);
