#include "core/json/reader.h"

#include "core/base/util.h"
#include "kernels/number.h"

enum { END = -1, MAX_SAFE_DIGITS = 19 };

static bool failed(const td_json_reader *json)
{
    return json->failure != TD_JSON_OK;
}

__attribute__((cold)) void td_json_fail(td_json_reader *json, td_json_failure failure)
{
    if (failed(json))
        return;
    json->failure = failure;
    json->failure_offset = td_json_offset(json);
    json->next = json->end;
    json->unfetched = 0;
}

__attribute__((cold)) void td_json_expected(td_json_reader *json, const char *what)
{
    if (!failed(json))
        json->expected = what;
    td_json_fail(json, TD_JSON_INVALID);
}

/* ---- Bytes ---- */

static void set_piece(td_json_reader *json, td_text piece)
{
    json->next = piece.data;
    json->end = piece.data + piece.length;
    json->end_offset += piece.length;
    json->unfetched -= piece.length;
}

static void set_first_piece(td_json_reader *json, td_text piece)
{
    set_piece(json, piece);
    json->next = td_text_skip_bom(piece).data;
}

void td_json_reader_init(td_json_reader *json, td_text text)
{
    *json = (td_json_reader){.unfetched = text.length, .max_text = SIZE_MAX};
    set_first_piece(json, text);
}

void td_json_reader_init_stream(td_json_reader *json, td_json_refill_fn *refill, void *source,
                                uint64_t offset, uint64_t length, size_t max_text)
{
    *json = (td_json_reader){.end_offset = offset,
                             .unfetched = length,
                             .refill = refill,
                             .source = source,
                             .max_text = max_text};
    set_first_piece(json, refill(source, length));
}

void td_json_reader_free(td_json_reader *json)
{
    td_buffer_free(&json->text);
}

__attribute__((cold)) static bool fetch(td_json_reader *json)
{
    if (json->unfetched)
        set_piece(json, json->refill(json->source, json->unfetched));
    return json->next != json->end;
}

static inline int peek_byte(td_json_reader *json)
{
    return json->next != json->end || fetch(json) ? (unsigned char)*json->next : END;
}

static inline int read_byte(td_json_reader *json)
{
    int c = peek_byte(json);
    if (c != END)
        json->next++;
    return c;
}

static inline int peek_token(td_json_reader *json)
{
    int c;
    while ((c = peek_byte(json)) <= ' ' && (c == ' ' || c == '\n' || c == '\r' || c == '\t'))
        json->next++;
    return c;
}

int td_json_peek(td_json_reader *json)
{
    return peek_token(json);
}

static inline bool accept(td_json_reader *json, char c)
{
    if (peek_token(json) != c)
        return false;
    json->next++;
    return true;
}

bool td_json_accept(td_json_reader *json, char c)
{
    return accept(json, c);
}

void td_json_read_end(td_json_reader *json)
{
    if (peek_token(json) != END)
        td_json_expected(json, "the end");
}

/* ---- Objects and arrays ---- */

void td_json_enter(td_json_reader *json, char bracket)
{
    if (!accept(json, bracket))
        td_json_expected(json, bracket == '{' ? "an object" : "an array");
    json->at_first = true;
}

static inline bool step(td_json_reader *json, char closing)
{
    bool first = json->at_first;
    json->at_first = false;
    if (accept(json, closing))
        return false;
    if (!first && !accept(json, ','))
        td_json_expected(json, closing == '}' ? "',' or '}'" : "',' or ']'");
    return !failed(json);
}

bool td_json_next_key(td_json_reader *json)
{
    if (!step(json, '}'))
        return false;
    td_json_read_string(json);
    if (!accept(json, ':'))
        td_json_expected(json, "':'");
    return !failed(json);
}

bool td_json_next_item(td_json_reader *json)
{
    return step(json, ']');
}

/* ---- Strings ---- */

/* Call it after appending to json->text. */
static inline void check_text(td_json_reader *json)
{
    if (json->text.failed)
        td_json_fail(json, TD_JSON_NO_MEMORY);
    else if (json->text.length > json->max_text)
        td_json_fail(json, TD_JSON_TOO_LARGE);
}

static uint32_t read_hex4(td_json_reader *json)
{
    uint32_t value = 0;
    for (int i = 0; i < 4; i++) {
        int digit = td_hex_digit(read_byte(json));
        if (digit < 0)
            td_json_expected(json, "four hexadecimal digits");
        value = value << 4 | ((uint32_t)digit & 15);
    }
    return value;
}

static uint32_t read_escape(td_json_reader *json)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    int c = read_byte(json);
    const char *letter = c > 0 ? strchr(letters, c) : NULL;
    if (letter)
        return (uint32_t)meanings[letter - letters];
    if (c != 'u')
        td_json_expected(json, "an escape");

    uint32_t high = read_hex4(json);
    if (high < 0xD800 || high > 0xDFFF)
        return high;
    bool follows = read_byte(json) == '\\';
    uint32_t low = follows && read_byte(json) == 'u' ? read_hex4(json) : 0;
    if (high < 0xDC00 && low >= 0xDC00 && low <= 0xDFFF)
        return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
    td_json_expected(json, "a surrogate pair");
    return 0;
}

/* The fast path: the length of an ASCII string without escapes that ends in this piece; else -1. */
static ptrdiff_t measure_plain_string(const td_json_reader *json)
{
    for (const char *at = json->next; json->end - at >= 8; at += 8) {
        /* Sets the top bit of each byte that is not ASCII, is a control character, a quote or a
         * backslash. A borrow may set later ones too, but only the first is used. */
        uint64_t word = td_load_u64(at);
        uint64_t marks = word | (word - TD_EIGHT_OF(' ')) |
                         ((word ^ TD_EIGHT_OF('"')) - TD_EIGHT_OF(1)) |
                         ((word ^ TD_EIGHT_OF('\\')) - TD_EIGHT_OF(1));
        marks &= TD_EIGHT_OF(0x80);
        if (marks) {
            at += __builtin_ctzll(marks) / 8;
            return *at == '"' ? at - json->next : -1;
        }
    }
    return -1;
}

static void read_any_string(td_json_reader *json)
{
    unsigned seen = 0;
    for (int c; (c = peek_byte(json)) != '"' && !failed(json);) {
        if (c == '\\') {
            json->next++;
            td_append_code_point(&json->text, read_escape(json));
        } else if (c < ' ') {
            td_json_expected(json, "the end of the string");
        } else {
            const char *run = json->next;
            for (; run < json->end && (c = (unsigned char)*run) >= ' ' && c != '"' && c != '\\';
                 run++)
                seen |= (unsigned)c;
            td_buffer_append(&json->text, json->next, (size_t)(run - json->next));
            json->next = run;
        }
        check_text(json);
    }
    read_byte(json);
    if (seen & 0x80 && !td_is_utf8(td_text_in(&json->text)))
        td_json_expected(json, "UTF-8 text");
}

td_text td_json_read_string(td_json_reader *json)
{
    td_buffer_truncate(&json->text, 0);
    if (!accept(json, '"'))
        td_json_expected(json, "a string");
    ptrdiff_t length = failed(json) ? -1 : measure_plain_string(json);
    if (length >= 0) {
        td_buffer_append(&json->text, json->next, (size_t)length);
        json->next += length + 1;
    } else {
        read_any_string(json);
    }
    check_text(json);
    return failed(json) ? td_text_of("") : td_text_in(&json->text);
}

/* ---- Numbers and other words ---- */

static bool is_word_byte(int c)
{
    bool is_letter = (c | 0x20) >= 'a' && (c | 0x20) <= 'z';
    return (c >= '0' && c <= '9') || is_letter || c == '-' || c == '+' || c == '.';
}

static td_text read_word(td_json_reader *json)
{
    td_buffer_truncate(&json->text, 0);
    for (int c = peek_token(json); is_word_byte(c); c = peek_byte(json)) {
        td_buffer_append(&json->text, json->next++, 1);
        check_text(json);
    }
    return failed(json) ? td_text_of("") : td_text_in(&json->text);
}

/* The fast path: reads a size that cannot overflow, if ',' or ']' follows it in this piece. */
static bool read_plain_size(uint64_t *size, td_json_reader *json)
{
    if (peek_token(json) == END || json->end - json->next <= MAX_SAFE_DIGITS)
        return false;
    const char *at = json->next;
    uint64_t value = 0;
    size_t digits = 0;
    for (; digits < MAX_SAFE_DIGITS && at[digits] >= '0' && at[digits] <= '9'; digits++)
        value = value * 10 + (uint64_t)(at[digits] - '0');
    if (!digits || (digits > 1 && *at == '0') || (at[digits] != ',' && at[digits] != ']'))
        return false;
    json->next += digits;
    *size = value;
    return true;
}

static uint64_t read_any_size(td_json_reader *json)
{
    td_text digits = read_word(json);
    uint64_t value;
    if (td_parse_u64(&value, digits) && (digits.data[0] != '0' || digits.length == 1))
        return value;
    td_json_expected(json, "a whole number from 0 to 2^64 - 1");
    return 0;
}

size_t td_json_read_sizes(uint64_t *sizes, size_t max, td_json_reader *json)
{
    size_t count = 0;
    for (td_json_enter(json, '['); step(json, ']'); count++) {
        uint64_t size;
        if (!read_plain_size(&size, json))
            size = read_any_size(json);
        if (count < max)
            sizes[count] = size;
    }
    return count;
}

static bool skip_digits(const char **c)
{
    size_t count = strspn(*c, "0123456789");
    *c += count;
    return count > 0;
}

/* -? (0 | [1-9][0-9]*) (\.[0-9]+)? ([eE][+-]?[0-9]+)? */
static td_json_token classify_number(const char *c)
{
    c += *c == '-';
    if (*c == '0')
        c++;
    else if (!skip_digits(&c))
        return TD_JSON_OTHER;
    if (!*c)
        return TD_JSON_INTEGER;
    if (*c == '.' && (c++, !skip_digits(&c)))
        return TD_JSON_OTHER;
    if (*c == 'e' || *c == 'E') {
        c += c[1] == '+' || c[1] == '-' ? 2 : 1;
        if (!skip_digits(&c))
            return TD_JSON_OTHER;
    }
    return *c ? TD_JSON_OTHER : TD_JSON_REAL;
}

td_json_token td_json_read_token(td_json_reader *json)
{
    int c = peek_token(json);
    if (c == '{' || c == '[') {
        td_json_enter(json, (char)c);
        return c == '{' ? TD_JSON_OBJECT : TD_JSON_ARRAY;
    }
    if (c == '"') {
        td_json_read_string(json);
        return failed(json) ? TD_JSON_OTHER : TD_JSON_STRING;
    }
    td_text word = read_word(json);
    return td_text_is(word, "true")    ? TD_JSON_TRUE
           : td_text_is(word, "false") ? TD_JSON_FALSE
           : td_text_is(word, "null")  ? TD_JSON_NULL
                                       : classify_number(word.data);
}
