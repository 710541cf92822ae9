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
    bool full = nearest->count == nearest->most;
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
