/* What the name of a revision means: which directory, and which branch of it.
 *
 *     main, bf16, bf16-Q4_K_M, merged    a branch of the repo's own directory
 *     v1, refs/pr/1, COMMIT              a pin: a snapshot of a Hugging Face cache, as stored
 *     v1:bf16                            a branch of that snapshot
 *     a commit that tensord made         the branch that has or had it */
#pragma once

#include "core/catalog/snapshot.h"
#include "core/model/names.h"

enum { TD_BRANCH_MAIN, TD_BRANCH_MERGED = 4, TD_BRANCH_COUNT };

/* Without those that name one of several GGUFs. */
extern const char *const td_branch_names[TD_BRANCH_COUNT];

/* The number of the branch that a name begins with, or TD_BRANCH_COUNT. Only a dtype may have an
 * ending, after a dash; without one, ending->data is NULL. */
unsigned td_branch_parse(td_text *ending, td_text name);

typedef struct td_location {
    const td_directory *directory; /* NULL: the repo has no such revision */
    td_text branch;                /* its name, or a commit that tensord made */
    bool is_asked_by_commit;       /* of a snapshot in a Hugging Face cache */
    /* Its main or else any of its snapshots; NULL if there is no such repo. */
    const td_directory *repo;
} td_location;

/* An empty revision is main. Fails when the repo's name fits several. */
td_status td_locate(td_location *location, const td_snapshot *snapshot, td_text repo,
                    td_text revision, td_error *err);

/* Whether a repo's pin is a ref, and asking for its name leads to its snapshot as stored. */
bool td_is_served_ref(const td_snapshot *snapshot, const td_repo *pin);

/* How much of "REVISION/PATH" is the revision, which may have slashes of its own. */
size_t td_resolve_revision_length(const td_snapshot *snapshot, td_text repo, td_text text);

/* Writes the first digits of a commit that tensord makes for a snapshot with this pin. */
void td_mark_pin(char commit[TD_COMMIT_DIGITS + 1], const char *pin);
