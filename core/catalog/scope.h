/* The catalog as it would be if it held only some of its models.
 *
 * A scope is a list of globs with commas between them, and has the models whose ids match one.
 * Several lists, with spaces between them, have the models that are in all. */
#pragma once

#include "core/catalog/snapshot.h"

/* A new snapshot, which holds `whole`. */
td_status td_scope_apply(td_snapshot **scoped, td_snapshot *whole, const char *scope,
                         td_error *err);
bool td_scope_has(td_text scope, const td_model *model);
