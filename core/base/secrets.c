#include "core/base/secrets.h"

#include <ctype.h>
#include <strings.h>

#include "core/base/util.h"

enum { MIN_TOKEN_LENGTH = 8, MIN_KEY_LENGTH = 16, MIN_RANDOM_RUN = 20 };

/* Lists of words, with spaces between them. */
static const char secret_words[] =
    "password passwords passwd passphrase secret secrets credential credentials apikey apikeys "
    "apitoken authtoken accesstoken hftoken accesskey secretkey pgpassword dbpassword "
    "authorization cookie webhook jwt dsn";
static const char before_secret_key[] =
    "api access auth secret private account subscription license signing encryption session "
    "refresh bearer hub hf huggingface wandb github comet neptune clearml openai anthropic aws";
static const char before_vocabulary_token[] =
    "bos eos eot eod pad padding unk unknown sep cls mask blank start end stop special delimiter "
    "image video audio vision boi eoi placeholder initializer modifier instance class trigger "
    "prefix suffix middle activation";

/* The prefixes that services give their tokens, so that secret scanners can find them. */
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

/* Removes and returns the last word of a name in snake case or camel case. */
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
    bool hints = is_listed(last, "key sig signature");
    for (td_text word = before; word.length; word = pop_word(&part)) /* "api_key_prod" */
        hints |= is_listed(word, secret_words) || is_listed(word, "key token");
    return hints ? TD_SECRET_IF_RANDOM : TD_NOT_SECRET;
}

td_secrecy td_secrecy_of(td_text name)
{
    td_secrecy secrecy = TD_NOT_SECRET;
    for (td_text part; secrecy != TD_SECRET && td_text_next(&part, &name, '.');)
        secrecy = secrecy_of_part(part); /* "key.weight" names a tensor */
    return secrecy;
}

/* An ordinary name has short words, with digits only at their ends. A random key mixes letters and
 * digits, or has no words. */
static bool looks_random(td_text value)
{
    size_t run = 0, longest_run = 0, mixes = 0;
    for (size_t i = 0; i < value.length; i++) {
        unsigned char c = (unsigned char)value.data[i];
        if (c == ' ')
            return false;
        run = isalnum(c) ? run + 1 : 0;
        longest_run = td_max(longest_run, run);
        mixes += i && isalpha(c) && isdigit((unsigned char)value.data[i - 1]);
    }
    return value.length >= MIN_KEY_LENGTH && (mixes >= 3 || longest_run >= MIN_RANDOM_RUN);
}

bool td_is_secret(td_secrecy secrecy, td_text value)
{
    if (secrecy == TD_SECRET_IF_RANDOM)
        return looks_random(value);
    if (secrecy == TD_SECRET_UNLESS_WORD)
        return value.length >= MIN_TOKEN_LENGTH && !is_one_of(value.data[0], "<[") &&
               !memchr(value.data, ' ', value.length);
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
        if (td_text_starts_with(word, td_text_of(token_prefixes[i]))) {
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
    td_text host = {text.data + at + 3, find(text, at + 3, "/?# \n\"'") - at - 3};
    const char *sign = memrchr(host.data, '@', host.length);
    td_text login = {host.data, sign ? (size_t)(sign - host.data) : 0};
    bool is_name = !memchr(login.data, ':', login.length) && login.length < MIN_KEY_LENGTH;
    return is_name ? (td_text){0} : login;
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
    bool is_string = value.length && !is_one_of(value.data[0], "-|>") &&
                     skip(value, 0, "0123456789.)") < value.length &&
                     !is_listed(value, "null none none) true true) false false)");
    return is_string ? value : (td_text){0};
}

/* The text between a bracket and the one that closes it. */
static td_text read_bracketed(td_text text, size_t open)
{
    size_t end = open + 1;
    for (size_t depth = 1; end < text.length; end++) {
        depth += is_one_of(text.data[end], "[{");
        depth -= is_one_of(text.data[end], "]}");
        if (!depth)
            break;
    }
    return (td_text){text.data + open + 1, end - open - 1};
}

/* The body of a private key in PEM, given where its first line's "KEY-----" ends. */
static td_text find_pem_body(td_text text, size_t start, size_t end)
{
    static const char mark[] = "PRIVATE KEY-----";
    size_t length = strlen(mark);
    if (end < length || end - start >= length ||
        memcmp(text.data + end - length, mark, length) != 0 ||
        (end < text.length && !is_one_of(text.data[end], "\r\n\\")))
        return (td_text){0};
    const char *last = memmem(text.data + end, text.length - end, "-----", strlen("-----"));
    bool is_first_line = last && text.length - (size_t)(last - text.data) > 5 && last[5] == 'E';
    return (td_text){text.data + end, is_first_line ? (size_t)(last - text.data) - end : 0};
}

/* The string in `name=v`, `name: v`, `"name": "v"` or `--name v`, given where the name ends. */
static td_text find_value(td_text text, size_t at, bool is_flag, bool allows_lists)
{
    size_t sign = skip(text, at, "\\\"' ");
    bool has_sign = sign < text.length && is_one_of(text.data[sign], is_flag ? ":=," : ":=");
    size_t start = skip(text, has_sign ? sign + 1 : at, "\\ ");
    if ((!has_sign && !is_flag) || start == text.length)
        return (td_text){0};
    if (is_one_of(text.data[start], "[{"))
        return allows_lists ? read_bracketed(text, start) : (td_text){0};
    return is_one_of(text.data[start], "\"'") ? read_quoted(text, start) : read_bare(text, start);
}

/* The secret that the word at [start, *end) is, or is the name of. *end moves past what was read.
 */
static td_text find_secret(td_text text, size_t start, size_t *end)
{
    td_text word = {text.data + start, *end - start}, value = find_login(text, *end);
    if (is_marked_token(word))
        return word;
    if (!value.length)
        value = find_pem_body(text, start, *end);
    bool is_flag = word.length > 2 && memcmp(word.data, "--", 2) == 0;
    bool may_have_value = *end < text.length && is_one_of(text.data[*end], "\\\"' :=");
    td_secrecy secrecy = value.length ? TD_SECRET : TD_NOT_SECRET;
    if (!value.length && may_have_value && (secrecy = td_secrecy_of(word)))
        value = find_value(text, *end, is_flag, secrecy == TD_SECRET);
    if (start > 1 && text.data[start - 1] == ' ' && is_letter(text.data[start - 2]) && !is_flag)
        secrecy = secrecy == TD_SECRET_UNLESS_WORD ? TD_SECRET_IF_RANDOM : secrecy; /* prose */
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
        bool is_list = secret.data > text.data && is_one_of(secret.data[-1], "[{") &&
                       at != (size_t)(secret.data - text.data);
        td_buffer_puts(out, is_list ? "" : TD_REDACTED); /* an empty list is still JSON */
        copied = (size_t)(secret.data - text.data) + secret.length;
    }
    td_buffer_append(out, text.data + copied, text.length - copied);
}
