/* inih recognises comments, sections and keys. What it cannot do in a standard build is done here:
 *
 * - It cuts a line at 200 bytes, knows no line that ends in CR alone, and joins an indented line to
 *   the one before. So next_line splits and trims the lines.
 * - It has no quotes, so it cuts "a ; b" at the semicolon, and it gives the same value for `k =#a`
 *   and for `k = #a`, which is a comment. So parse_value reads the value from the whole line. */
#include "config/ini.h"

#include <ctype.h>
#include <ini.h>
#include <stdio.h>
#include <strings.h>

#include "config/small_file.h"
#include "core/base/util.h"

typedef struct reader {
    td_text rest, line;
    unsigned number;
    td_ini_fn *apply;
    void *context;
    td_status status;
    td_error *err;
} reader;

/* Text pasted from a web page or a word processor has no-break spaces. */
static td_text trim(td_text text)
{
    static const char no_break[] = "\xC2\xA0";
    for (;;) {
        text = td_text_trim(text);
        if (text.length >= 2 && memcmp(text.data, no_break, 2) == 0)
            text.data += 2;
        else if (text.length < 2 || memcmp(text.data + text.length - 2, no_break, 2) != 0)
            return text;
        text.length -= 2;
    }
}

/* inih's fgets. It gets as much of the line as fits, and r->line keeps the whole. */
static char *next_line(char *dst, int room, void *context)
{
    reader *r = context;
    if (!r->rest.length || r->status != TD_OK)
        return NULL;
    const char *start = r->rest.data;
    size_t length = strcspn(start, "\r\n");
    size_t consumed = td_min(length + 1 + td_starts_with(start + length, "\r\n"), r->rest.length);
    r->rest = (td_text){start + consumed, r->rest.length - consumed};
    r->line = trim((td_text){start, length});
    r->number++;
    snprintf(dst, (size_t)room, "%.*s", (int)r->line.length, r->line.data);
    return dst;
}

static bool starts_comment(char c)
{
    return c == '#' || c == ';';
}

static td_status parse_value(td_text *value, td_text text, td_error *err)
{
    static const char *const quotes[][2] = {{"\"", "\""}, {"'", "'"}, {"“", "”"}, {"‘", "’"}};
    const char *end = text.data + text.length;
    for (size_t i = 0; text.length && i < TD_COUNT(quotes); i++) {
        if (!td_starts_with(text.data, quotes[i][0]))
            continue;
        size_t width = strlen(quotes[i][0]);
        const char *close = memmem(text.data + width, text.length - width, quotes[i][1], width);
        if (!close)
            return td_fail(err, TD_BAD_SETTING, "the value has no closing quote");
        td_text after = trim((td_text){close + width, (size_t)(end - close) - width});
        if (after.length && !starts_comment(after.data[0]))
            return td_fail(err, TD_BAD_SETTING,
                           "'%.*s' follows the closing quote; for a list, repeat the key",
                           TD_SHOW(after));
        *value = (td_text){text.data + width, (size_t)(close - text.data) - width};
        return TD_OK;
    }
    const char *at = text.data;
    while (at < end && !(starts_comment(*at) && isspace((unsigned char)at[-1])))
        at++;
    *value = trim((td_text){text.data, (size_t)(at - text.data)});
    return TD_OK;
}

static td_status apply_pair(const reader *r, const char *section, const char *name)
{
    td_text heading = trim(td_text_of(section)), spelled = trim(td_text_of(name)), value;
    if (heading.length && (heading.length != 7 || strncasecmp(heading.data, "tensord", 7) != 0))
        return td_fail(r->err, TD_BAD_SETTING,
                       "this lies under [%.*s], but the only section is [tensord]",
                       TD_SHOW(heading));
    char key[128];
    snprintf(key, sizeof key, "%.*s", TD_SHOW(spelled));
    for (char *c = key; *c; c++)
        *c = (char)(*c == '_' ? '-' : tolower((unsigned char)*c));

    size_t skip = strcspn(r->line.data, "=:") + 1;
    TD_TRY(
        parse_value(&value, trim((td_text){r->line.data + skip, r->line.length - skip}), r->err));
    return r->apply(r->context, r->number, key, value, r->err);
}

static int on_pair(void *context, const char *section, const char *name, const char *value)
{
    reader *r = context;
    if (value) /* some builds of inih also report sections and bare words */
        r->status = apply_pair(r, section, name);
    return value ? r->status == TD_OK : !name;
}

td_status td_ini_read(const char *path, td_ini_fn *apply, void *context, td_error *err)
{
    td_buffer text = {0};
    if (td_read_small_text(&text, path, err) != TD_OK)
        return err->code;
    reader r = {td_text_in(&text), .apply = apply, .context = context, .err = err};
    int bad_line = ini_parse_stream(next_line, &r, on_pair, &r);
    td_buffer_free(&text);
    if (bad_line <= 0)
        return bad_line ? td_fail_memory(err) : TD_OK;
    if (r.status == TD_OK || (unsigned)bad_line < r.number)
        err->code = td_fail(err, TD_BAD_SETTING,
                            "this is not KEY = VALUE, [tensord] or a comment that begins with #");
    return td_error_context(err, "%.400s:%d", path, bad_line);
}
