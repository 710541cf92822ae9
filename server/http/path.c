#include "server/http/path.h"

#include "core/hub/resolve.h"
#include "server/http/request.h"

/* The decoded path, and where each part between raw slashes ends in it. */
typedef struct parts {
    td_text path;
    size_t *ends, count;
} parts;

static td_status find_parts(parts *p, const char *encoded, td_arena *arena, td_error *err)
{
    TD_TRY(td_percent_decode(&p->path, arena, td_text_of(encoded), err));
    size_t slashes = 0, at = 0;
    for (const char *c = encoded; *c; c++)
        slashes += *c == '/';
    p->ends = td_arena_alloc(arena, (slashes + 1) * sizeof *p->ends);
    if (!p->ends)
        return td_fail_memory(err);
    p->count = 0;
    for (const char *c = encoded; *c; c += *c == '%' ? 3 : 1, at++)
        if (*c == '/')
            p->ends[p->count++] = at;
    p->ends[p->count++] = at;
    return TD_OK;
}

static td_text up_to(const parts *p, size_t last)
{
    return (td_text){p->path.data, p->ends[last]};
}

static td_text part_after(const parts *p, size_t last)
{
    if (last + 1 >= p->count)
        return (td_text){NULL, 0};
    return (td_text){p->path.data + p->ends[last] + 1, p->ends[last + 1] - p->ends[last] - 1};
}

static bool is_id(const td_snapshot *snapshot, td_text name)
{
    return td_snapshot_model(snapshot, name) != NULL;
}

td_status td_split_model_path(td_model_path *split, const char *encoded,
                              const td_snapshot *snapshot, bool thorough, td_is_word_fn *is_word,
                              const void *context, td_arena *arena, td_error *err)
{
    parts p;
    TD_TRY(find_parts(&p, encoded, arena, err));

    /* The candidates are the longest id and the longest alias. Two more serve only for the error
     * message: the first place where the path could split, and the longest name that is followed by
     * something other than a route word. */
    enum { ID, ALIAS, NO_WORD, GUESS, KINDS };
    size_t found[KINDS] = {p.count, p.count, p.count, p.count};
    for (size_t last = 0; last < p.count; last++) {
        td_text word = part_after(&p, last), name = up_to(&p, last);
        bool id = is_id(snapshot, name), alias = !id && td_snapshot_has_alias(snapshot, name);
        if (!id && !alias &&
            (found[ID] < p.count || found[ALIAS] < p.count || found[GUESS] < p.count))
            continue; /* keep only the first guess, and only while no name matches */
        bool splits = name.length + 1 >= p.path.length ? !word.length : is_word(context, word);
        if (splits || id)
            found[id ? (splits ? ID : NO_WORD) : alias ? ALIAS : GUESS] = last;
    }
    size_t kind = ID;
    while (kind < GUESS && found[kind] == p.count)
        kind++;

    size_t last = found[kind];
    *split = (td_model_path){.word = part_after(&p, last)};
    if (last + 2 < p.count)
        split->name =
            (td_text){p.path.data + p.ends[last + 1] + 1, p.path.length - p.ends[last + 1] - 1};
    return td_resolve_model(&split->model, snapshot, up_to(&p, last), thorough, err);
}
