#include "config/values.h"

#include <inttypes.h>
#include <strings.h>

#include "core/base/text.h"
#include "core/base/util.h"

static td_status refuse(const td_setting *setting, const char *text, td_error *err)
{
    return td_fail(err, TD_BAD_SETTING, "'%.100s' is not valid; give %s", text,
                   setting->value ? setting->value : "true or false");
}

/* The position of `text` among the words, in any case; `count` if it is none of them. */
static size_t find_word(const char *text, const char *const *words, size_t count)
{
    size_t at = 0;
    while (at < count && strcasecmp(text, words[at]) != 0)
        at++;
    return at;
}

td_status td_set_switch(void *field, const td_setting *setting, const char *text, td_error *err)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    size_t at = find_word(text, words, TD_COUNT(words));
    *(bool *)field = at % 2;
    return at < TD_COUNT(words) ? TD_OK : refuse(setting, text, err);
}

td_status td_set_text(void *field, const td_setting *setting, const char *text, td_error *err)
{
    if (!text[0])
        return refuse(setting, text, err);
    if (!setting->is_list) {
        *(const char **)field = text;
        return TD_OK;
    }
    td_buffer_append(field, &text, sizeof text);
    return td_buffer_check(field, err);
}

td_status td_set_count(void *field, const td_setting *setting, const char *text, td_error *err)
{
    uint64_t *count = field;
    if (td_parse_u64(count, td_text_of(text)) && *count >= setting->min && *count <= setting->max)
        return TD_OK;
    return td_fail(err, TD_BAD_SETTING,
                   "'%.100s' is not valid; give a whole number from %" PRIu64 " to %" PRIu64, text,
                   setting->min, setting->max);
}

td_status td_set_size(void *field, const td_setting *setting, const char *text, td_error *err)
{
    static const char *const units[] = {"", "B", "K", "KiB", "M", "MiB", "G", "GiB", "T", "TiB"};
    size_t digits = strspn(text, "0123456789");
    size_t unit = find_word(text + digits + strspn(text + digits, " "), units, TD_COUNT(units));
    uint64_t *size = field;
    if (unit < TD_COUNT(units) && td_parse_u64(size, (td_text){text, digits}) &&
        td_mul_size(size, *size, UINT64_C(1) << (unit / 2 * 10)) && *size >= setting->min)
        return TD_OK;
    return td_fail(err, TD_BAD_SETTING,
                   "'%.100s' is not valid; give a size of at least %" PRIu64 " bytes, such as 512M "
                   "or 2G",
                   text, setting->min);
}

td_status td_set_device(void *field, const td_setting *setting, const char *text, td_error *err)
{
    static const char numbered[] = "cuda:";
    uint64_t ordinal = 0;
    size_t device = find_word(text, td_device_names, TD_DEVICE_COUNT);
    if (strncasecmp(text, numbered, strlen(numbered)) == 0 &&
        td_parse_u64(&ordinal, td_text_of(text + strlen(numbered))) && ordinal <= INT32_MAX)
        device = TD_DEVICE_CUDA;
    *(td_device_choice *)field = (td_device_choice){(td_device)device, (int)ordinal};
    return device < TD_DEVICE_COUNT ? TD_OK : refuse(setting, text, err);
}

static bool find_compute_dtype(td_dtype *dtype, const char *text)
{
    *dtype = td_dtype_by_name_any_case(text);
    return *dtype == TD_F32 || *dtype == TD_F16 || *dtype == TD_BF16;
}

td_status td_set_dtype(void *field, const td_setting *setting, const char *text, td_error *err)
{
    return find_compute_dtype(field, text) ? TD_OK : refuse(setting, text, err);
}

td_status td_set_dtype_rule(void *field, const td_setting *setting, const char *text, td_error *err)
{
    char *equals = strrchr(text, '='); /* in the config's own copy of the text */
    td_dtype_rule rule = {.glob = text};
    if (!equals || equals == text || !find_compute_dtype(&rule.dtype, equals + 1))
        return refuse(setting, text, err);
    *equals = '\0';
    td_buffer_append(field, &rule, sizeof rule);
    return td_buffer_check(field, err);
}

td_status td_set_isa(void *field, const td_setting *setting, const char *text, td_error *err)
{
    size_t isa = find_word(text, td_isa_names, TD_ISA_COUNT);
    if (isa == TD_ISA_COUNT && strcasecmp(text, "auto") != 0)
        return refuse(setting, text, err);
    *(unsigned *)field = isa < TD_ISA_COUNT ? td_isa_up_to((td_isa)isa) : ~0u;
    return TD_OK;
}

/* For a value such as "local|portable": whether it is the second word. */
td_status td_set_either(void *field, const td_setting *setting, const char *text, td_error *err)
{
    const char *bar = strchr(setting->value, '|');
    size_t length = (size_t)(bar - setting->value);
    bool is_first = strncasecmp(text, setting->value, length) == 0 && !text[length];
    *(bool *)field = strcasecmp(text, bar + 1) == 0;
    return is_first || *(bool *)field ? TD_OK : refuse(setting, text, err);
}

/* A browser sends exactly "scheme://host[:port]", so anything more would never match. */
td_status td_set_origin(void *field, const td_setting *setting, const char *text, td_error *err)
{
    static const char host_characters[] = "abcdefghijklmnopqrstuvwxyz0123456789.-_:[]";
    const char *host = strstr(text, "://");
    if (strcmp(text, "*") == 0 ||
        (host && host > text && host[3] && !host[3 + strspn(host + 3, host_characters)]))
        return td_set_text(field, setting, text, err);
    return td_fail(err, TD_BAD_SETTING,
                   "'%.100s' is not valid; give * or an origin such as https://example.org:8443, "
                   "in lower case and without a path",
                   text);
}
