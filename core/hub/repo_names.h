/* Repos in the order of their names, each under the one name by which it is listed. */
#pragma once

#include "core/catalog/snapshot.h"

/* The first, in byte order, that is not before `from`; NULL if there is none. */
const td_repo *td_repo_seek(const td_snapshot *snapshot, td_text from);
/* The one after `repo`, or NULL. */
const td_repo *td_repo_next(const td_snapshot *snapshot, const td_repo *repo);
