#include "core/base/nearest.h"

#include <ctype.h>
#include <stdio.h>

#include "core/base/util.h"

/* Longer names are not compared, which bounds the work for each name. */
enum { MAX_COMPARED = 256, SHOWN = 150, MIN_PART = 3 };

static td_text from(td_text text, size_t start)
{
    return (td_text){text.data + start, text.length - start};
}

/* The length of the start that both have, ignoring case. */
static size_t shared_start(td_text a, td_text b)
{
    size_t i = 0, end = td_min(a.length, b.length);
    while (i < end && tolower((unsigned char)a.data[i]) == tolower((unsigned char)b.data[i]))
        i++;
    return i;
}

/* An edit adds, drops or replaces a letter, or swaps two neighbours. */
static bool is_within_edits(td_text a, td_text b, size_t edits)
{
    size_t shared = shared_start(a, b);
    a = from(a, shared);
    b = from(b, shared);
    if (!a.length || !b.length)
        return a.length + b.length <= edits;
    if (!edits--)
        return false;
    bool is_swap = shared_start(from(a, 1), b) && shared_start(a, from(b, 1));
    return is_within_edits(from(a, 1), b, edits) || is_within_edits(a, from(b, 1), edits) ||
           is_within_edits(from(a, 1), from(b, 1), edits) ||
           (is_swap && is_within_edits(from(a, 2), from(b, 2), edits));
}

static bool is_word_edge(td_text text, size_t at)
{
    return at == 0 || at == text.length || !isalnum((unsigned char)text.data[at - 1]) ||
           !isalnum((unsigned char)text.data[at]);
}

/* Whether `part` is in `whole`, from the start of a word; with `whole_words`, to the end of one. */
static bool contains(td_text whole, td_text part, bool whole_words)
{
    for (size_t at = 0; part.length >= MIN_PART && at + part.length <= whole.length; at++)
        if (is_word_edge(whole, at) && shared_start(from(whole, at), part) == part.length &&
            (!whole_words || is_word_edge(whole, at + part.length)))
            return true;
    return false;
}

/* The parts of a name end in '.' or '/'. Returns the offset after the separator that ends the part
 * at `start`, or 0 if that part is the last. */
static size_t end_of_part(td_text name, size_t start)
{
    for (size_t i = start; i < name.length; i++)
        if (name.data[i] == '.' || name.data[i] == '/')
            return i + 1;
    return 0;
}

/* Whether only the first part of `wanted` is wrong, as in "transformer.h.0.bias" for
 * "model.h.0.bias", or "openai/gpt2" for "openai-community/gpt2". An ending as short as "weight"
 * or "model.safetensors" does not count, since unrelated names share it. */
static bool has_other_prefix(td_text name, td_text wanted)
{
    size_t start = end_of_part(wanted, 0);
    if (!start)
        return false;
    size_t second = end_of_part(wanted, start);
    bool is_telling = second ? end_of_part(wanted, second) != 0 : wanted.data[start - 1] == '/';
    td_text ending = from(wanted, start - 1);
    return is_telling && ending.length > MIN_PART && name.length > ending.length &&
           shared_start(from(name, name.length - ending.length), ending) == ending.length;
}

/* Whether `whole` is `rest` with one more part in the middle, as "a.mlp.b" is of "a.b". */
static bool has_extra_part(td_text whole, td_text rest)
{
    size_t shared = shared_start(whole, rest), start = 0, end;
    while ((end = end_of_part(whole, start)) && end <= shared)
        start = end;
    return start && end && is_within_edits(from(whole, end), from(rest, start), 0);
}

static td_likeness likeness_of(td_text name, td_text wanted)
{
    size_t longer = td_max(name.length, wanted.length);
    if (longer > MAX_COMPARED)
        return TD_UNLIKE;
    if (is_within_edits(name, wanted, 0))
        return TD_OTHER_CASE;
    if (contains(name, wanted, false))
        return TD_LONGER_FORM;
    if (longer >= 3 && is_within_edits(name, wanted, 1))
        return TD_ONE_TYPO;
    if (3 * name.length >= wanted.length && contains(wanted, name, true))
        return TD_SHORTER_FORM;
    if (has_other_prefix(name, wanted) || has_extra_part(name, wanted) ||
        has_extra_part(wanted, name))
        return TD_ONE_WRONG_PART;
    return longer >= 7 && is_within_edits(name, wanted, 2) ? TD_TWO_TYPOS : TD_UNLIKE;
}

static bool adds_parts_to(td_text name, td_text start)
{
    return td_text_starts_with(name, start) && end_of_part(name, start.length) == start.length + 1;
}

void td_nearest_offer(td_nearest *nearest, td_text name)
{
    td_likeness likeness = likeness_of(name, nearest->wanted);
    if (likeness > nearest->likeness) {
        nearest->likeness = likeness;
        nearest->count = 0;
    }
    if (likeness == TD_UNLIKE || likeness < nearest->likeness)
        return;

    /* "org/gpt2" and "org/gpt2/model.safetensors" are one suggestion, so keep only the shorter. */
    size_t kept = 0;
    for (size_t i = 0; i < nearest->count; i++) {
        if (adds_parts_to(name, nearest->names[i]))
            return;
        if (!adds_parts_to(nearest->names[i], name))
            nearest->names[kept++] = nearest->names[i];
    }
    nearest->count = kept;
    if (kept < nearest->max_count)
        nearest->names[nearest->count++] = name;
}

size_t td_names_seek(td_name_at_fn *name_at, const void *array, size_t count, td_text wanted)
{
    size_t low = 0, high = count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        td_text name;
        name_at(&name, array, middle);
        if (td_text_compare(name, wanted) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* ---- Searching many names ---- */

enum { NEIGHBOURS = 4, MAX_FOUND = 64, MAX_SIBLINGS = 6, MAX_GUESS = 256, MAX_CORRECTIONS = 2 };

typedef struct search {
    td_name_at_fn *name_at;
    const void *array;
    size_t count, found_count;
    size_t found[MAX_FOUND]; /* indexes, in order */
} search;

static td_text name_or_empty(const search *s, size_t at)
{
    td_text name = td_text_of("");
    if (at < s->count)
        s->name_at(&name, s->array, at);
    return name;
}

static void add_neighbours(search *s, size_t middle)
{
    size_t end = td_min(middle + NEIGHBOURS, s->count), i = 0;
    for (size_t at = middle - td_min(middle, NEIGHBOURS); at < end; at++) {
        while (i < s->found_count && s->found[i] < at)
            i++;
        if (s->found_count == MAX_FOUND || (i < s->found_count && s->found[i] == at))
            continue;
        memmove(s->found + i + 1, s->found + i, (s->found_count++ - i) * sizeof at);
        s->found[i] = at;
    }
}

static td_text join(char room[MAX_GUESS], td_text head, size_t head_length, td_text tail,
                    size_t tail_start)
{
    int length = snprintf(room, MAX_GUESS, "%.*s%.*s", (int)head_length, head.data,
                          (int)(tail.length - tail_start), tail.data + tail_start);
    return (td_text){room, td_min((size_t)length, MAX_GUESS - 1)};
}

/* Finds the first part of `guess` that no name has there. If it is the last, the neighbours are
 * good suggestions. Otherwise tries again with that part dropped, replaced, or preceded by one. */
static void try_guess(search *s, td_text guess, unsigned corrections)
{
    size_t at = td_names_seek(s->name_at, s->array, s->count, guess), start = 0, end;
    while ((end = end_of_part(guess, start)) &&
           (td_text_starts_with(name_or_empty(s, at), (td_text){guess.data, end}) ||
            td_text_starts_with(name_or_empty(s, at - 1), (td_text){guess.data, end})))
        start = end;
    if ((!end && start) || corrections == MAX_CORRECTIONS ||
        td_text_starts_with(name_or_empty(s, at), guess))
        add_neighbours(s, at);
    if (!corrections || (!end && start))
        return;

    char room[MAX_GUESS];
    td_text parent = {guess.data, start}, next = parent;
    if (end)
        try_guess(s, join(room, guess, start, guess, end), corrections - 1);
    for (int i = 0; i < MAX_SIBLINGS; i++) {
        td_text sibling = name_or_empty(s, td_names_seek(s->name_at, s->array, s->count, next));
        if (!sibling.length || !td_text_starts_with(sibling, parent))
            return;
        size_t length = end_of_part(sibling, start);
        if (length)
            try_guess(s, join(room, sibling, length, guess, start), corrections - 1);
        if (length && end)
            try_guess(s, join(room, sibling, length, guess, end), corrections - 1);
        /* No UTF-8 has this byte, so it sorts after all the names that share the part. */
        next = length ? join(room, sibling, length, td_text_of("\xff"), 0)
                      : join(room, sibling, sibling.length, td_text_of("\x01"), 0);
    }
}

void td_nearest_search(td_nearest *nearest, td_name_at_fn *name_at, const void *array, size_t count)
{
    search s = {.name_at = name_at, .array = array, .count = count};
    bool are_few = count <= TD_FEW_NAMES;
    if (!are_few)
        try_guess(&s, (td_text){nearest->wanted.data, td_min(nearest->wanted.length, MAX_GUESS)},
                  MAX_CORRECTIONS);
    td_text name;
    for (size_t i = 0; i < (are_few ? count : s.found_count); i++)
        if (name_at(&name, array, are_few ? i : s.found[i]))
            td_nearest_offer(nearest, name);
}

const char *td_nearest_hint(td_nearest *nearest)
{
    char *end = nearest->sentence;
    *end = '\0';
    for (size_t i = 0; i < nearest->count; i++) {
        bool last = i + 1 == nearest->count;
        const char *before = i == 0 ? "; did you mean" : last ? " or" : ",";
        end += snprintf(end, sizeof nearest->sentence - (size_t)(end - nearest->sentence),
                        "%s '%.*s'%s", before, (int)td_min(nearest->names[i].length, SHOWN),
                        nearest->names[i].data, last ? "?" : "");
    }
    return nearest->sentence;
}
