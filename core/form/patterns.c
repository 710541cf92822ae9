#include "core/form/patterns.h"

#include <ctype.h>
#include <stdlib.h>

#include "core/base/util.h"

enum { MAX_PATH_BYTES = 255, MAX_DEPTH = 16, MAX_REGEX_BYTES = 8192 /* of all together */ };

/* In a plain key, a dot that is not escaped. It sorts before every other letter. */
enum { ANY_LETTER = 1 };

typedef struct td_pattern {
    const char *text;
    size_t order;
    const json_t *value;
} td_pattern;

/* ---- Regexes ----
 *
 * Each step takes the set of places in the path that a match may have reached, and gives the set
 * that it may reach next. A repeat runs its atom once for each letter of the path at most, and
 * repeats do not nest, so the time is at most the pattern's length times the path's, squared. */

/* Of places in the path, or of letters. */
typedef struct set {
    uint64_t words[4];
} set;

typedef struct matcher {
    const char *at;
    td_text path;
    unsigned depth, repeats;
    bool is_refused;
} matcher;

static void add(set *s, size_t member)
{
    s->words[member / 64] |= UINT64_C(1) << member % 64;
}

static bool has(set s, size_t member)
{
    return s.words[member / 64] >> member % 64 & 1;
}

/* Returns whether it grew. */
static bool add_all(set *s, set more)
{
    bool grew = false;
    for (size_t i = 0; i < TD_COUNT(s->words); i++) {
        grew |= (more.words[i] & ~s->words[i]) != 0;
        s->words[i] |= more.words[i];
    }
    return grew;
}

static set letters(int first, int last)
{
    set s = {0};
    for (int letter = first; letter <= last; letter++)
        add(&s, (size_t)letter);
    return s;
}

static set inverse(set s)
{
    return (set){{~s.words[0], ~s.words[1], ~s.words[2], ~s.words[3]}};
}

static bool take(matcher *m, char letter)
{
    return *m->at == letter && m->at++;
}

/* A letter or an escape. */
static set read_letter(matcher *m)
{
    bool is_escaped = take(m, '\\');
    int letter = (unsigned char)*m->at;
    m->at += letter != 0;
    if (is_escaped && (letter == 'd' || letter == 'w')) {
        set s = letters('0', '9');
        for (const char *range = "AZaz__"; letter == 'w' && *range; range += 2)
            add_all(&s, letters(range[0], range[1]));
        return s;
    }
    m->is_refused |= !letter || letter > '~' || (is_escaped && isalnum(letter));
    return letters(letter, letter);
}

static set read_class(matcher *m)
{
    bool is_negated = take(m, '^');
    set s = {0};
    do {
        const char *c = m->at;
        m->is_refused |= *c == '[';
        add_all(&s, read_letter(m));
        if (m->at[0] == '-' && m->at[1] != ']') {
            bool is_range =
                isalnum((unsigned char)c[0]) && isalnum((unsigned char)c[2]) && c[0] <= c[2];
            m->is_refused |= !is_range;
            if (is_range)
                add_all(&s, letters(c[0], c[2]));
            m->at += is_range ? 2 : 0;
        }
    } while (!m->is_refused && !take(m, ']'));
    return is_negated ? inverse(s) : s;
}

static set match_choice(matcher *m, set from);

static set match_atom(matcher *m, set from)
{
    set to = {0};
    if (take(m, '(')) {
        m->at += td_starts_with(m->at, "?:") ? 2 : 0;
        m->is_refused |= ++m->depth > MAX_DEPTH;
        to = match_choice(m, from);
        m->depth--;
        m->is_refused |= !take(m, ')');
    } else if (*m->at == '^' || *m->at == '$') {
        size_t place = *m->at++ == '^' ? 0 : m->path.length;
        m->is_refused |= *m->at && strchr("*+?{", *m->at); /* as by Python */
        if (has(from, place))
            add(&to, place);
    } else {
        m->is_refused |= strchr("*+?{", *m->at) != NULL;
        set wanted = take(m, '.') ? inverse(to) : take(m, '[') ? read_class(m) : read_letter(m);
        for (size_t i = 0; i < TD_COUNT(from.words); i++)
            for (uint64_t word = from.words[i]; word; word &= word - 1) {
                size_t place = 64 * i + (size_t)__builtin_ctzll(word);
                if (place < m->path.length && has(wanted, (unsigned char)m->path.data[place]))
                    add(&to, place + 1);
            }
    }
    return to;
}

static bool read_count(unsigned *count, matcher *m)
{
    const char *start = m->at;
    for (*count = 0; isdigit((unsigned char)*m->at) && *count <= MAX_PATH_BYTES; m->at++)
        *count = 10 * *count + (unsigned)(*m->at - '0');
    return m->at != start;
}

/* *, +, ? or {m,n}; if there is none, once. */
static void read_bounds(unsigned *least, unsigned *most, matcher *m)
{
    const char *start = m->at;
    *least = *m->at != '*' && *m->at != '?';
    *most = take(m, '*') || take(m, '+') ? MAX_PATH_BYTES : 1;
    if (m->at == start && !take(m, '?') && take(m, '{')) {
        m->is_refused |= !read_count(least, m);
        *most = *least;
        if (take(m, ',') && !read_count(most, m))
            *most = MAX_PATH_BYTES;
        m->is_refused |= !take(m, '}') || *least > *most || *most > MAX_PATH_BYTES;
    }
    if (m->at != start)
        take(m, '?'); /* being lazy changes which match is found, but not whether one is */
}

static set match_repeat(matcher *m, set from)
{
    const char *atom = m->at;
    unsigned repeats = m->repeats, least, most;
    set reached = match_atom(m, from), to = {0};
    read_bounds(&least, &most, m);
    m->is_refused |= most > 1 && m->repeats++ != repeats;
    if (!least)
        to = from;
    for (unsigned count = 1; count <= most && !m->is_refused; count++) {
        if ((count >= least && !add_all(&to, reached)) || count == most)
            break;
        reached = match_atom(&(matcher){.at = atom, m->path}, reached);
    }
    return to;
}

static set match_choice(matcher *m, set from)
{
    set to = {0};
    do {
        set reached = from;
        while (!m->is_refused && *m->at && *m->at != '|' && *m->at != ')')
            reached = match_repeat(m, reached);
        add_all(&to, reached);
    } while (!m->is_refused && take(m, '|'));
    return to;
}

/* ---- Plain keys ---- */

/* The key without its escapes; NULL if it is more than letters and dots, or out of memory. */
static const char *as_plain(td_arena *arena, const char *key)
{
    char plain[MAX_PATH_BYTES + 1];
    size_t length = 0;
    for (const char *c = key; *c; c++) {
        bool is_escaped = c[0] == '\\' && c[1] == '.';
        c += is_escaped;
        if (length == sizeof plain ||
            (!isalnum((unsigned char)*c) && !strchr(c == key ? "^._-" : "._-", *c)))
            return NULL;
        plain[length++] = (char)(*c == '.' && !is_escaped ? ANY_LETTER : *c);
    }
    return td_arena_text(arena, plain, length);
}

static int plain_order(const void *left, const void *right)
{
    const td_pattern *a = left, *b = right;
    int order = strcmp(a->text, b->text);
    return order ? order : (a->order > b->order) - (a->order < b->order);
}

/* Among keys that agree before `depth`, the first whose letter there is not less than this one. */
static const td_pattern *seek(const td_pattern *low, const td_pattern *high, size_t depth,
                              int letter)
{
    while (low < high) {
        const td_pattern *middle = low + (high - low) / 2;
        if (middle->text[depth] < letter)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

/* Walks the sorted keys as a trie. */
static void search(const td_pattern **best, const td_pattern *low, const td_pattern *high,
                   size_t depth, td_text rest)
{
    if (low == high)
        return;
    if (!rest.length && !low->text[depth] && (!*best || low->order < (*best)->order))
        *best = low;
    for (int i = 0; rest.length && i < 2; i++) {
        int letter = i ? ANY_LETTER : rest.data[0];
        search(best, seek(low, high, depth, letter), seek(low, high, depth, letter + 1), depth + 1,
               (td_text){rest.data + 1, rest.length - 1});
    }
}

/* ---- Both ---- */

static td_status add_pattern(td_patterns *patterns, size_t *regex_bytes, td_pattern pattern,
                             td_arena *arena, td_error *err)
{
    const char *plain = as_plain(arena, pattern.text);
    if (plain) {
        pattern.text = plain;
        patterns->plain[patterns->plain_count++] = pattern;
        return TD_OK;
    }
    TD_TRY(td_arena_check(arena, err));
    if ((*regex_bytes += strlen(pattern.text)) > MAX_REGEX_BYTES)
        return td_fail(err, TD_CANNOT_MERGE,
                       "its regexes are longer than %d bytes in all; name the modules plainly",
                       MAX_REGEX_BYTES);
    matcher m = {.at = pattern.text, td_text_of("")};
    match_choice(&m, (set){0});
    if (m.is_refused || *m.at)
        return td_fail(err, TD_CANNOT_MERGE,
                       "the regex '%.200s' is not supported; use only letters, ., \\d, \\w, [], "
                       "(), |, ^, $, and repeats that do not nest",
                       pattern.text);
    patterns->others[patterns->other_count++] = pattern;
    return TD_OK;
}

td_status td_patterns_read(td_patterns *patterns, const json_t *json, td_arena *arena,
                           td_error *err)
{
    size_t count = json_object_size(json) + json_array_size(json), regex_bytes = 0;
    *patterns = (td_patterns){td_arena_alloc(arena, count * sizeof(td_pattern)),
                              td_arena_alloc(arena, count * sizeof(td_pattern)), 0, 0};
    TD_TRY(td_arena_check(arena, err));
    void *at = json_object_iter((json_t *)json);
    for (size_t i = 0; i < count; i++, at = json_object_iter_next((json_t *)json, at)) {
        const json_t *value = at ? json_object_iter_value(at) : json_array_get(json, i);
        const char *key = at ? json_object_iter_key(at) : json_string_value(value);
        if (!key)
            return td_fail(err, TD_CANNOT_MERGE, "its items must be text");
        TD_TRY(add_pattern(patterns, &regex_bytes, (td_pattern){key, i, value}, arena, err));
    }
    qsort(patterns->plain, patterns->plain_count, sizeof(td_pattern), plain_order);
    return TD_OK;
}

td_status td_patterns_find(const json_t **value, const td_patterns *patterns, td_text path,
                           td_error *err)
{
    *value = NULL;
    if (!patterns->plain_count && !patterns->other_count)
        return TD_OK;
    bool is_simple = path.length <= MAX_PATH_BYTES;
    for (size_t i = 0; is_simple && i < path.length; i++)
        is_simple = path.data[i] >= ' ' && path.data[i] <= '~' && path.data[i] != '^';
    if (!is_simple)
        return td_fail(err, TD_CANNOT_MERGE,
                       "patterns are matched only against names of up to %d ASCII letters",
                       MAX_PATH_BYTES);

    const td_pattern *best = NULL, *first = patterns->plain, *end = first + patterns->plain_count;
    search(&best, seek(first, end, 0, '^'), seek(first, end, 0, '^' + 1), 1, path);
    set starts = {0};
    for (size_t i = 0; i <= path.length; i++) {
        if (i && path.data[i - 1] != '.')
            continue;
        add(&starts, i);
        search(&best, first, end, 0, (td_text){path.data + i, path.length - i});
    }
    for (size_t i = 0; i < patterns->other_count; i++) {
        const td_pattern *p = &patterns->others[i];
        if ((!best || p->order < best->order) &&
            has(match_choice(&(matcher){.at = p->text, path}, starts), path.length))
            best = p;
    }
    *value = best ? best->value : NULL;
    return TD_OK;
}
