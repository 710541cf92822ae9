/* What `tensord publish` copies: the repo that the daemon would make of a path. */
#pragma once

#include "config/settings.h"
#include "core/catalog/roots.h"
#include "core/hub/revision.h"

typedef struct td_source {
    const char *path;
    td_roots roots;
    td_snapshot *snapshot;
    const td_directory *directory;
    const td_revision *revision;
    td_buffer models; /* const td_model *: those with tensors, by id */
} td_source;

/* Lists the repo, and logs what it leaves out. Fails if anything shows that the source is broken or
 * incomplete, but reads no tensor. The source must begin zeroed, and be freed after a failure too.
 */
td_status td_source_open(td_source *source, const char *path, const td_config *config,
                         const td_context *context, td_error *err);
/* Fails if it has changed since it was opened. */
td_status td_source_verify(const td_source *source, td_error *err);
void td_source_free(td_source *source);
