/* Gives each model of a snapshot a repo whose name the Hub's clients accept. */
#pragma once

#include "core/catalog/snapshot.h"

/* Fills in repos_by_name and model_repos, from the snapshot's `models` and `repos`. */
td_status td_repos_index(td_snapshot *snapshot, td_error *err);
