#include "core/base/nearest.h"

#include <ctype.h>
#include <stdio.h>

#include "core/base/util.h"

/* Only the ends of long names are compared, which bounds the work for each name. */
enum { COMPARED = 96, SHOWN = 150 };

static td_text tail_of(td_text text)
{
    size_t length = td_min(text.length, COMPARED);
    return (td_text){text.data + text.length - length, length};
}

/* Levenshtein distance, ignoring case. Gives up with `bound` once it cannot get below it. */
static size_t edit_distance(td_text a, td_text b, size_t bound)
{
    size_t row[COMPARED + 1];
    for (size_t j = 0; j <= b.length; j++)
        row[j] = j;
    for (size_t i = 1; i <= a.length; i++) {
        size_t diagonal = row[0], least = row[0] = i;
        int letter = tolower((unsigned char)a.data[i - 1]);
        for (size_t j = 1; j <= b.length; j++) {
            size_t replaced = diagonal + (letter != tolower((unsigned char)b.data[j - 1]));
            diagonal = row[j];
            row[j] = td_min(replaced, td_min(row[j], row[j - 1]) + 1);
            least = td_min(least, row[j]);
        }
        if (least >= bound)
            return bound;
    }
    return row[b.length];
}

static bool contains(td_text whole, td_text part)
{
    return part.length >= 4 && memmem(whole.data, whole.length, part.data, part.length);
}

void td_nearest_offer(td_nearest *nearest, td_text name)
{
    bool full = nearest->count == nearest->max_count;
    size_t bound = full ? nearest->distances[nearest->count - 1] : SIZE_MAX;
    size_t distance = edit_distance(tail_of(nearest->wanted), tail_of(name), bound);
    /* A missing or extra prefix, such as "model.", is a small mistake however long it is. */
    if (contains(name, nearest->wanted) || contains(nearest->wanted, name))
        distance = td_min(distance, 2);
    if (distance >= bound)
        return;

    size_t at = full ? nearest->count - 1 : nearest->count++;
    for (; at > 0 && nearest->distances[at - 1] > distance; at--) {
        nearest->names[at] = nearest->names[at - 1];
        nearest->distances[at] = nearest->distances[at - 1];
    }
    nearest->names[at] = name;
    nearest->distances[at] = distance;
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

/* ---- Searching many names. Their parts end in '.' or '/'. ---- */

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

/* The offset after the separator that ends the part at `start`; 0 if that part is the last. */
static size_t end_of_part(td_text name, size_t start)
{
    for (size_t i = start; i < name.length; i++)
        if (name.data[i] == '.' || name.data[i] == '/')
            return i + 1;
    return 0;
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
