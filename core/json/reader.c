#include "core/json/reader.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "kernels/number.h"

enum { END = -1, MAX_WORD_BYTES = 400, MAX_SAFE_DIGITS = 19 };

void td_json_reader_init(td_json_reader *json, td_cursor *in, uint64_t length)
{
    *json = (td_json_reader){.in = in, .unfetched = length};
}

td_status td_json_reader_open_file(td_json_reader *json, td_cursor *in, td_error *err)
{
    if (td_cursor_size(in) > TD_MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes of JSON", TD_MAX_HEADER_BYTES);
    td_text head = td_cursor_peek(in, 3);
    if (head.length >= 2 && (!head.data[0] || !head.data[1] || (uint8_t)head.data[0] >= 0xFE))
        return td_fail(err, TD_INVALID_MODEL,
                       "its text is UTF-16 or binary; save it as UTF-8 JSON");
    td_skip(in, head.length - td_text_skip_bom(head).length);
    td_json_reader_init(json, in, td_remaining(in));
    return TD_OK;
}

static bool failed(const td_json_reader *json)
{
    return json->fault.code != TD_OK;
}

static void stop(td_json_reader *json, td_status code)
{
    json->fault.code = code;
    json->next = json->end = NULL;
    json->unfetched = 0;
}

__attribute__((cold)) static void expected(td_json_reader *json, const char *what)
{
    if (failed(json))
        return;
    uint64_t at = td_tell(json->in) - (json->next ? (uint64_t)(json->end - json->next) : 0);
    stop(json,
         td_fail(&json->fault, TD_INVALID_MODEL,
                 "its JSON is invalid near byte %" PRIu64 ": expected %s" TD_CORRUPT, at, what));
}

__attribute__((cold)) static bool fetch(td_json_reader *json)
{
    if (!json->unfetched)
        return false;
    td_text window = td_cursor_peek(json->in, 1);
    size_t length = td_min(window.length, json->unfetched);
    td_skip(json->in, length);
    json->next = window.data;
    json->end = window.data + length;
    json->unfetched -= length;
    return length > 0;
}

static inline int peek_byte(td_json_reader *json)
{
    return json->next != json->end || fetch(json) ? (unsigned char)*json->next : END;
}

static inline int take_byte(td_json_reader *json)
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

td_status td_json_reader_end(td_json_reader *json, td_status status, td_error *err)
{
    while (status == TD_OK && accept(json, '\0')) /* some writers pad with NULs */
        ;
    if (status == TD_OK && td_json_peek(json) != END)
        expected(json, "the end");
    td_buffer_free(&json->text);
    if (!failed(json))
        return status;
    *err = json->fault;
    return err->code;
}

void td_json_enter(td_json_reader *json, char bracket)
{
    if (!accept(json, bracket))
        expected(json, bracket == '{' ? "an object" : "an array");
    json->at_first = true;
}

static inline bool step(td_json_reader *json, char closing)
{
    bool first = json->at_first;
    json->at_first = false;
    if (accept(json, closing))
        return false;
    if (!first && !accept(json, ','))
        expected(json, closing == '}' ? "',' or '}'" : "',' or ']'");
    return !failed(json);
}

bool td_json_next_key(td_json_reader *json)
{
    if (!step(json, '}'))
        return false;
    td_json_read_string(json);
    if (!accept(json, ':'))
        expected(json, "':'");
    return !failed(json);
}

bool td_json_next_item(td_json_reader *json)
{
    return step(json, ']');
}

static uint32_t read_hex4(td_json_reader *json)
{
    uint32_t value = 0;
    for (int i = 0; i < 4; i++) {
        int digit = td_hex_digit(take_byte(json));
        if (digit < 0)
            expected(json, "four hexadecimal digits");
        value = value << 4 | ((uint32_t)digit & 15);
    }
    return value;
}

static uint32_t read_escape(td_json_reader *json)
{
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    int c = take_byte(json);
    const char *letter = c > 0 ? strchr(letters, c) : NULL;
    if (letter)
        return (uint32_t)meanings[letter - letters];
    if (c != 'u')
        expected(json, "an escape");

    uint32_t high = read_hex4(json);
    if (high < 0xD800 || high > 0xDFFF)
        return high;
    bool follows = take_byte(json) == '\\';
    uint32_t low = follows && take_byte(json) == 'u' ? read_hex4(json) : 0;
    if (high < 0xDC00 && low >= 0xDC00 && low <= 0xDFFF)
        return 0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00);
    expected(json, "a surrogate pair");
    return 0;
}

/* The length of the string's text if it is unescaped ASCII that ends within the window; else -1. */
static ptrdiff_t measure_plain_string(const td_json_reader *json)
{
    for (const char *at = json->next; json->end - at >= 8; at += 8) {
        /* A byte's top bit marks it as special. A borrow can only spoil the bytes after a mark. */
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
            expected(json, "the end of the string");
        } else {
            const char *run = json->next;
            for (; run < json->end && (c = (unsigned char)*run) >= ' ' && c != '"' && c != '\\';
                 run++)
                seen |= (unsigned)c;
            td_buffer_append(&json->text, json->next, (size_t)(run - json->next));
            json->next = run;
        }
        if (json->text.length > TD_MAX_FIELD_BYTES)
            stop(json, td_fail_limit(&json->fault, "bytes in one string", TD_MAX_FIELD_BYTES));
    }
    take_byte(json);
    if (seen & 0x80 && !json->text.failed && !td_is_utf8(td_text_in(&json->text)))
        expected(json, "UTF-8 text");
}

td_text td_json_read_string(td_json_reader *json)
{
    td_buffer_truncate(&json->text, 0);
    if (!accept(json, '"'))
        expected(json, "a string");
    ptrdiff_t length = failed(json) ? -1 : measure_plain_string(json);
    if (length >= 0) {
        td_buffer_append(&json->text, json->next, (size_t)length);
        json->next += length + 1;
    } else {
        read_any_string(json);
    }
    if (json->text.failed)
        stop(json, td_fail_memory(&json->fault));
    return failed(json) ? td_text_of("") : td_text_in(&json->text);
}

/* Reads a number or a literal, unchecked. */
static td_text read_word(char word[MAX_WORD_BYTES + 1], td_json_reader *json)
{
    size_t length = 0;
    for (int c = td_json_peek(json); length < MAX_WORD_BYTES; c = peek_byte(json)) {
        bool letter = (c | 0x20) >= 'a' && (c | 0x20) <= 'z';
        if (!(c >= '0' && c <= '9') && !letter && c != '-' && c != '+' && c != '.')
            break;
        word[length++] = *json->next++;
    }
    word[length] = '\0';
    return (td_text){word, length};
}

/* Reads a size that cannot overflow, if ',' or ']' follows it within the window. */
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
    char word[MAX_WORD_BYTES + 1];
    td_text digits = read_word(word, json);
    uint64_t value;
    if (td_parse_u64(&value, digits) && (word[0] != '0' || digits.length == 1))
        return value;
    expected(json, "a whole number from 0 to 2^64 - 1");
    return 0;
}

size_t td_json_read_sizes(uint64_t *sizes, size_t room, td_json_reader *json)
{
    size_t count = 0;
    for (td_json_enter(json, '['); step(json, ']'); count++) {
        uint64_t size;
        if (!read_plain_size(&size, json))
            size = read_any_size(json);
        if (count < room)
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

static bool is_number(const char *c)
{
    c += *c == '-';
    if (*c == '0')
        c++;
    else if (!skip_digits(&c))
        return false;
    if (*c == '.' && (c++, !skip_digits(&c)))
        return false;
    if (*c == 'e' || *c == 'E') {
        c += c[1] == '+' || c[1] == '-' ? 2 : 1;
        if (!skip_digits(&c))
            return false;
    }
    return *c == '\0';
}

/* Not JSON, but Python writes and reads them. */
static bool is_python_float(td_text word)
{
    return td_text_is(word, "NaN") || td_text_is(word, "Infinity") || td_text_is(word, "-Infinity");
}

static void read_scalar(td_json_reader *json, td_meta *out)
{
    char word[MAX_WORD_BYTES + 1];
    td_text text = read_word(word, json);
    int64_t integer;
    uint64_t natural;
    if (td_text_is(text, "null"))
        td_meta_null(out);
    else if (td_text_is(text, "true") || td_text_is(text, "false"))
        td_meta_bool(out, word[0] == 't');
    else if (!is_number(word) && !is_python_float(text))
        expected(json, "a value");
    else if (td_parse_u64(&natural, text))
        td_meta_uint(out, natural);
    else if (td_parse_i64(&integer, text))
        td_meta_int(out, integer);
    else
        td_meta_float(out, strtod(word, NULL));
}

static void read_nested(td_json_reader *json, td_meta *out, int depth)
{
    int c = td_json_peek(json);
    if (c == '"') {
        td_text text = td_json_read_string(json);
        td_meta_text(out, text.data, text.length);
    } else if (c != '{' && c != '[') {
        read_scalar(json, out);
    } else if (depth == TD_MAX_NESTING) {
        stop(json, td_fail_limit(&json->fault, "levels of nesting", TD_MAX_NESTING));
    } else {
        td_json_enter(json, (char)c);
        (c == '{' ? td_meta_begin_map : td_meta_begin_list)(out);
        while (c == '{' ? td_json_next_key(json) : td_json_next_item(json)) {
            if (c == '{')
                td_meta_key(out, td_buffer_text(&json->text), json->text.length);
            read_nested(json, out, depth + 1);
        }
        td_meta_end(out);
    }
}

void td_json_read_value(td_json_reader *json, td_meta *out)
{
    read_nested(json, out, 0);
}
