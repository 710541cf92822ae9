#include "core/hub/locate.h"

#include <limits.h>
#include <stdio.h>
#include <zlib.h>

#include "core/base/util.h"

enum { PIN_DIGITS = 8 };

const char *const td_branch_names[TD_BRANCH_COUNT] = {"main", "f32", "f16", "bf16", "merged"};

unsigned td_branch_parse(td_text *ending, td_text name)
{
    td_text word = td_text_of("");
    *ending = name;
    td_text_next(&word, ending, '-');
    unsigned number = 0;
    while (number < TD_BRANCH_COUNT && !td_text_is(word, td_branch_names[number]))
        number++;
    bool is_dtype = number > TD_BRANCH_MAIN && number < TD_BRANCH_MERGED;
    return !ending->data || (is_dtype && ending->length) ? number : TD_BRANCH_COUNT;
}

void td_mark_pin(char commit[TD_COMMIT_DIGITS + 1], const char *pin)
{
    char digits[PIN_DIGITS + 1];
    snprintf(digits, sizeof digits, "%08x", (unsigned)crc32_z(0, (const Bytef *)pin, strlen(pin)));
    memcpy(commit, digits, PIN_DIGITS);
}

static bool skip_prefix(td_text *text, const char *prefix)
{
    bool has_it = td_text_starts_with(*text, td_text_of(prefix));
    if (has_it)
        *text = (td_text){text->data + strlen(prefix), text->length - strlen(prefix)};
    return has_it;
}

/* Git's full name of a branch or tag means the same as the short one. */
static td_text short_name(td_text name)
{
    if (!skip_prefix(&name, "refs/heads/"))
        skip_prefix(&name, "refs/tags/");
    return name;
}

/* Takes ":BRANCH" off the end. Git allows no colon in a ref's name. */
static td_text take_branch(td_text *name)
{
    const char *colon = memrchr(name->data, ':', name->length);
    if (!colon)
        return td_text_of("main");
    td_text branch = {colon + 1, (size_t)(name->data + name->length - colon - 1)};
    name->length = (size_t)(colon - name->data);
    return branch;
}

static td_status find_exact_pin(const td_repo **found, const td_snapshot *snapshot, td_text repo,
                                td_text pin, td_error *err)
{
    char name[PATH_MAX];
    *found = NULL;
    if (repo.length + 1 + pin.length > sizeof name)
        return TD_OK;
    memcpy(name, repo.data, repo.length);
    name[repo.length] = '@';
    memcpy(name + repo.length + 1, pin.data, pin.length);
    TD_TRY(td_repo_find(found, snapshot, (td_text){name, repo.length + 1 + pin.length}, err));
    if (*found && !td_repo_is_pin_of(*found, repo))
        *found = NULL;
    return TD_OK;
}

/* The Hub's client keeps refs/pr/1 in the file refs/refs/pr/1, and git in refs/pr/1. */
static td_status find_pin(const td_repo **found, const td_snapshot *snapshot, td_text repo,
                          td_text pin, td_error *err)
{
    TD_TRY(find_exact_pin(found, snapshot, repo, short_name(pin), err));
    if (!*found && td_text_starts_with(pin, td_text_of("refs/")))
        TD_TRY(find_exact_pin(found, snapshot, repo, pin, err));
    if (!*found && skip_prefix(&pin, "refs/"))
        TD_TRY(find_exact_pin(found, snapshot, repo, pin, err));
    return TD_OK;
}

size_t td_resolve_revision_length(const td_snapshot *snapshot, td_text repo, td_text text)
{
    size_t start = text.length - short_name(text).length, length = 0, parts = 0;
    for (size_t end = start; end <= text.length && parts <= TD_MAX_REF_PARTS; end++) {
        if (end < text.length && text.data[end] != '/')
            continue;
        const td_repo *found;
        td_text pin = {text.data, end};
        take_branch(&pin);
        if (!parts++ || find_pin(&found, snapshot, repo, pin, &(td_error){0}) != TD_OK || found)
            length = end;
        if (pin.length < end) /* a branch ends it */
            break;
    }
    return length;
}

static bool is_own_commit(td_text name)
{
    for (size_t i = 0; i < name.length; i++)
        if (td_hex_digit(name.data[i]) < 0)
            return false;
    return name.length == TD_COMMIT_DIGITS && td_is_own_commit(name.data);
}

static const td_directory *find_marked(const td_snapshot *snapshot, td_text repo, td_text commit)
{
    for (const td_repo *pin = NULL; (pin = td_repo_next_pin(snapshot, repo, pin));) {
        char marked[TD_COMMIT_DIGITS + 1];
        td_mark_pin(marked, pin->directory->pin);
        if (memcmp(marked, commit.data, PIN_DIGITS) == 0)
            return pin->directory;
    }
    return NULL;
}

/* Whether a ref of this name, if there is one, is the revision. A client that shares the cache
 * leaves refs named after branches. But bf16-tuned can only be a branch where there are GGUFs. */
static bool may_be_ref(td_text name, const td_repo *main)
{
    td_text ending;
    return td_branch_parse(&ending, name) == TD_BRANCH_COUNT ||
           (ending.data && !(main && td_directory_has_gguf(main->directory)));
}

static bool is_named(const td_directory *directory, td_text name)
{
    const char *own = directory->pin ? directory->pin : directory->commit;
    return own && td_text_is(name, own);
}

static td_status locate_pin(td_location *location, const td_snapshot *snapshot, td_text repo,
                            td_text name, const td_repo *main, td_error *err)
{
    const td_repo *pin;
    TD_TRY(find_pin(&pin, snapshot, repo, name, err));
    /* A commit means one thing anywhere, but a ref counts only where the repo's name leads. */
    if (pin && main && pin->claim > main->claim && !is_named(pin->directory, name))
        pin = NULL;
    if (!pin && main && is_named(main->directory, name))
        pin = main;
    location->directory = pin ? pin->directory : NULL;
    return TD_OK;
}

static td_status locate_in(td_location *location, const td_snapshot *snapshot, td_text repo,
                           td_text revision, const td_repo *main, td_error *err)
{
    td_text name = short_name(revision), ending;
    if (is_own_commit(name)) {
        /* A client's copy of such a commit may be incomplete, so its source is asked first. */
        location->directory = find_marked(snapshot, repo, name);
        if (!location->directory && main && main->claim != TD_CLAIM_COPY)
            location->directory = main->directory;
    }
    bool is_branch = td_branch_parse(&ending, name) < TD_BRANCH_COUNT || is_own_commit(name);
    if (!location->directory && (may_be_ref(name, main) || memchr(name.data, ':', name.length))) {
        td_text pin = revision;
        location->branch = take_branch(&pin);
        TD_TRY(locate_pin(location, snapshot, repo, pin, main, err));
        if (location->directory) {
            const char *commit = location->directory->commit;
            location->is_asked_by_commit = commit && td_text_is(revision, commit);
            return TD_OK;
        }
    }
    location->branch = name;
    if (!location->directory && is_branch && main)
        location->directory = main->directory;
    return TD_OK;
}

td_status td_locate(td_location *location, const td_snapshot *snapshot, td_text repo,
                    td_text revision, td_error *err)
{
    const td_repo *main, *any = td_repo_next_pin(snapshot, repo, NULL);
    td_status status = td_repo_find(&main, snapshot, repo, err);
    any = main ? main : any;
    *location = (td_location){.repo = any ? any->directory : NULL};
    if (status != TD_OK && revision.length != TD_COMMIT_DIGITS)
        return status;
    /* A commit may tell apart two caches that hold the same repo. */
    td_error cause;
    if (locate_in(location, snapshot, repo, revision.length ? revision : td_text_of("main"),
                  status == TD_OK ? main : NULL, &cause) != TD_OK)
        return (*err = cause).code;
    return location->directory ? TD_OK : status;
}

bool td_is_served_ref(const td_snapshot *snapshot, const td_repo *pin)
{
    td_location location;
    td_text name = td_text_of(pin->pin);
    return !is_named(pin->directory, name) && !td_text_is(short_name(name), "main") &&
           !strchr(pin->pin, ':') &&
           td_locate(&location, snapshot, td_repo_id(pin), name, &(td_error){0}) == TD_OK &&
           location.directory == pin->directory && td_text_is(location.branch, "main");
}
