#include "core/base/secrets.h"

#include <ctype.h>
#include <strings.h>

#include "core/base/util.h"

enum { MIN_TOKEN_LENGTH = 8, MIN_KEY_LENGTH = 16 };

/* Lists of words, with spaces between them. */
static const char secret_words[] =
    "password passwords passwd passphrase secret secrets credential credentials apikey apikeys "
    "apitoken authtoken accesstoken hftoken authorization cookie webhook jwt dsn";
static const char before_secret_key[] =
    "api access auth secret private account subscription license signing encryption session "
    "refresh bearer hub hf huggingface wandb github";
static const char before_vocabulary_token[] =
    "bos eos eot eod pad padding unk unknown sep cls mask blank start end stop special delimiter "
    "image video audio vision boi eoi placeholder initializer modifier instance class trigger "
    "prefix suffix middle";

/* How issuers mark their tokens, so that scanners can find them. */
static const char *const token_prefixes[] = {"hf_",  "api_org_",    "sk-",      "ghp_",
                                             "gho_", "github_pat_", "glpat-",   "xoxb-",
                                             "AKIA", "AIza",        "wandb_v1_"};

static bool is_letter(char c)
{
    return isalpha((unsigned char)c);
}

static bool is_name_character(char c)
{
    return isalnum((unsigned char)c) || c == '_' || c == '-';
}

static bool is_one_of(char c, const char *characters)
{
    return c && strchr(characters, c);
}

static bool is_listed(td_text word, const char *list)
{
    for (td_text listed, rest = td_text_of(list); word.length && td_text_next(&listed, &rest, ' ');)
        if (listed.length == word.length && !strncasecmp(listed.data, word.data, word.length))
            return true;
    return false;
}

/* Takes the last word off a name in snake case or camel case. */
static td_text pop_word(td_text *name)
{
    const char *c = name->data;
    size_t end = name->length;
    while (end && !is_letter(c[end - 1]))
        end--;
    size_t start = end - (end > 0);
    while (start && is_letter(c[start - 1]) &&
           !(isupper((unsigned char)c[start]) && islower((unsigned char)c[start - 1])))
        start--;
    name->length = start;
    return (td_text){c + start, end - start};
}

static td_secrecy secrecy_of_part(td_text part)
{
    td_text last = pop_word(&part), before = pop_word(&part);
    if (is_listed(last, "url uri value str")) {
        last = before;
        before = pop_word(&part);
    }
    if (is_listed(last, secret_words) ||
        (is_listed(last, "key keys token tokens") && is_listed(before, before_secret_key)))
        return TD_SECRET;
    if (is_listed(last, "token"))
        return is_listed(before, before_vocabulary_token) ? TD_NOT_SECRET : TD_SECRET_UNLESS_WORD;
    if (is_listed(last, "pass pwd auth"))
        return before.length ? TD_SECRET_IF_RANDOM : TD_SECRET;
    return is_listed(last, "key") ? TD_SECRET_IF_RANDOM : TD_NOT_SECRET;
}

td_secrecy td_secrecy_of(td_text name)
{
    td_secrecy secrecy = TD_NOT_SECRET;
    for (td_text part; td_text_next(&part, &name, '.');)
        secrecy = (td_secrecy)td_max(secrecy, secrecy_of_part(part));
    return secrecy;
}

static bool looks_random(td_text value)
{
    bool has_digit = false, has_upper = false, has_lower = false;
    for (size_t i = 0; i < value.length; i++) {
        unsigned char c = (unsigned char)value.data[i];
        if (c == ' ')
            return false;
        has_digit |= isdigit(c) != 0;
        has_upper |= isupper(c) != 0;
        has_lower |= islower(c) != 0;
    }
    return value.length >= MIN_KEY_LENGTH && (has_digit || (has_upper && has_lower));
}

bool td_is_secret(td_secrecy secrecy, td_text value)
{
    if (secrecy == TD_SECRET_IF_RANDOM)
        return looks_random(value);
    if (secrecy == TD_SECRET_UNLESS_WORD)
        return value.length >= MIN_TOKEN_LENGTH && !is_one_of(value.data[0], "<[");
    return secrecy == TD_SECRET && value.length;
}

/* ---- Settings within text ---- */

static size_t skip(td_text text, size_t at, const char *characters)
{
    while (at < text.length && is_one_of(text.data[at], characters))
        at++;
    return at;
}

static size_t find(td_text text, size_t at, const char *characters)
{
    while (at < text.length && !is_one_of(text.data[at], characters))
        at++;
    return at;
}

static bool is_marked_token(td_text word)
{
    for (size_t i = 0; i < TD_COUNT(token_prefixes); i++) {
        size_t length = strlen(token_prefixes[i]);
        if (word.length > length && memcmp(word.data, token_prefixes[i], length) == 0) {
            size_t run = find(word, length, "_-") - length; /* not "hf_llama_3_finetune_v2" */
            td_text rest = {word.data + length, word.length - length};
            return looks_random(rest) && (run >= MIN_KEY_LENGTH || rest.length >= 48);
        }
    }
    return false;
}

/* "user:password" in "scheme://user:password@host", given where the scheme ends. */
static td_text find_login(td_text text, size_t at)
{
    if (text.length - at < 3 || memcmp(text.data + at, "://", 3) != 0)
        return (td_text){0};
    size_t start = at + 3, end = find(text, start, "@/ \n\"'");
    bool is_login = end < text.length && text.data[end] == '@';
    return is_login ? (td_text){text.data + start, end - start} : (td_text){0};
}

/* In JSON that lies within a JSON string, the quotes themselves come after a backslash. */
static td_text read_quoted(td_text text, size_t quote)
{
    bool is_nested = text.data[quote - 1] == '\\';
    size_t end = quote + 1;
    while (end < text.length && text.data[end] != (is_nested ? '\\' : text.data[quote]))
        end += text.data[end] == '\\' ? 2 : 1;
    return (td_text){text.data + quote + 1, td_min(end, text.length) - quote - 1};
}

static td_text read_bare(td_text text, size_t start)
{
    static const char ends[] = " \t\r\n,&}]\"'\\";
    td_text value = {text.data + start, find(text, start, ends) - start};
    if (is_listed(value, "bearer basic"))
        value.length = find(text, skip(text, start + value.length, " "), ends) - start;
    bool is_string = value.length && !is_one_of(value.data[0], "-[{") &&
                     skip(value, 0, "0123456789.") < value.length &&
                     !is_listed(value, "null none none) true true) false false)");
    return is_string ? value : (td_text){0};
}

/* The string in `name=v`, `name: v`, `"name": "v"` or `--name v`, given where the name ends. */
static td_text find_value(td_text text, size_t at, bool is_flag)
{
    size_t sign = skip(text, at, "\\\"' ");
    bool has_sign = sign < text.length && is_one_of(text.data[sign], is_flag ? ":=," : ":=");
    size_t start = skip(text, has_sign ? sign + 1 : at, "\\ ");
    if ((!has_sign && !is_flag) || start == text.length)
        return (td_text){0};
    return is_one_of(text.data[start], "\"'") ? read_quoted(text, start) : read_bare(text, start);
}

/* The secret that the word at [start, *end) is or announces. *end moves past what was read. */
static td_text find_secret(td_text text, size_t start, size_t *end)
{
    td_text word = {text.data + start, *end - start}, value = find_login(text, *end);
    if (is_marked_token(word))
        return word;
    bool is_flag = word.length > 2 && memcmp(word.data, "--", 2) == 0;
    bool may_have_value = *end < text.length && is_one_of(text.data[*end], "\\\"' :=");
    td_secrecy secrecy = value.length ? TD_SECRET : TD_NOT_SECRET;
    if (!value.length && may_have_value && (secrecy = td_secrecy_of(word)))
        value = find_value(text, *end, is_flag);
    if (value.length)
        *end = (size_t)(value.data - text.data) + value.length;
    return td_is_secret(secrecy, value) ? value : (td_text){0};
}

void td_append_redacted(td_buffer *out, td_text text)
{
    size_t copied = 0;
    for (size_t at = 0, end; at < text.length; at = td_max(end, at + 1)) {
        for (end = at; end < text.length && is_name_character(text.data[end]);)
            end++;
        td_text secret = end > at ? find_secret(text, at, &end) : (td_text){0};
        if (!secret.length)
            continue;
        td_buffer_append(out, text.data + copied, (size_t)(secret.data - text.data) - copied);
        td_buffer_puts(out, TD_REDACTED);
        copied = (size_t)(secret.data - text.data) + secret.length;
    }
    td_buffer_append(out, text.data + copied, text.length - copied);
}
