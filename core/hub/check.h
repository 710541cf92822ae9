/* Whether a repo can be served as the scan saw it. */
#pragma once

#include "core/catalog/directory.h"

/* Fails with TD_STALE_FILE if a file has changed since the scan, and with the cause if the main
 * weights are broken. `thorough` also looks for new files and for changes to broken models. Leave
 * it off after a rescan, or a download under way would fail every request. */
td_status td_repo_check(const td_directory *directory, bool thorough, td_error *err);
/* Only the first part of that: whether the directory's entries, or a ref that leads to it, have
 * changed. */
td_status td_repo_check_refs(const td_directory *directory, td_error *err);
/* Whether the repo in a Hugging Face cache that this snapshot belongs to may have gained a ref or a
 * snapshot. A request for a revision that exists need not wait for that to be scanned. */
td_status td_repo_check_cache(const td_directory *directory, td_error *err);
