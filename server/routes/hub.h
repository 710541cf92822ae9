/* What the routes under /hf share: from a path to a repo at a revision, and the Hub's error codes.
 */
#pragma once

#include "core/hub/resolve.h"
#include "server/http/request.h"

/* "{repo}[/{word}[/{revision}[@{tag}][/{path}]]]". A part that is absent is empty. */
typedef struct td_hub_path {
    td_text repo, word, revision, tag, path;
    const td_directory *directory; /* NULL for the refs of a cache that has no main */
} td_hub_path;

/* Splits the request's name, finds the repo and checks it against the disk. `words` ends with NULL,
 * and has "" if the path may end with the repo. */
td_status td_hub_find_repo(td_hub_path *path, td_request *request, const char *const *words,
                           td_error *err);

td_repo_query td_hub_query(const td_hub_path *path, const td_request *request);
/* The revision that the path names, or main. */
td_status td_hub_get_revision(const td_revision **revision, const td_hub_path *path,
                              td_request *request, td_error *err);

/* EntryNotFound, for the path's file or folder. */
td_status td_hub_fail_entry(td_request *request, const td_hub_path *path,
                            const td_revision *revision, const char *what, td_error *err);
