/* The refs of a repository in a Hugging Face cache: files below refs/ that each hold a commit. */
#pragma once

#include "core/catalog/folder.h"

typedef struct td_ref {
    td_file file;       /* named by its path below refs/ */
    const char *commit; /* "" if the file holds none */
} td_ref;

/* Its strings lie in the section's arena. */
typedef struct td_refs {
    td_buffer list;           /* td_ref, by commit */
    td_buffer folders;        /* td_file: refs/ and those below it */
    const char *main;         /* its commit, or "" */
    const char *main_problem; /* why that cannot be read; or NULL */
} td_refs;

/* `repo` is the folder that holds refs/. Free the refs even after a failure. */
td_status td_refs_read(td_refs *refs, const td_folder *repo, td_error *err);
void td_refs_free(td_refs *refs);

/* Returns how many refs, from *first on, name this commit. */
size_t td_refs_to(const td_ref **first, const td_refs *refs, const char *commit);
