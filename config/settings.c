#include "config/settings.h"

#include <inttypes.h>
#include <strings.h>

#include "core/base/text.h"
#include "core/base/util.h"
#include "core/pool/lanes.h"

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

static td_status parse_switch(void *field, const td_setting *setting, const char *text,
                              td_error *err)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    size_t at = find_word(text, words, TD_COUNT(words));
    *(bool *)field = at % 2;
    return at < TD_COUNT(words) ? TD_OK : refuse(setting, text, err);
}

static td_status parse_text(void *field, const td_setting *setting, const char *text, td_error *err)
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

static td_status parse_count(void *field, const td_setting *setting, const char *text,
                             td_error *err)
{
    uint64_t *count = field;
    if (td_parse_u64(count, td_text_of(text)) && *count >= setting->min && *count <= setting->max)
        return TD_OK;
    return td_fail(err, TD_BAD_SETTING,
                   "'%.100s' is not valid; give a whole number from %" PRIu64 " to %" PRIu64, text,
                   setting->min, setting->max);
}

static td_status parse_size(void *field, const td_setting *setting, const char *text, td_error *err)
{
    static const char *const units[] = {"", "B", "K", "KiB", "M", "MiB", "G", "GiB", "T", "TiB"};
    size_t digits = strspn(text, "0123456789");
    size_t unit = find_word(text + digits, units, TD_COUNT(units));
    uint64_t *size = field;
    if (unit < TD_COUNT(units) && td_parse_u64(size, (td_text){text, digits}) &&
        td_mul_size(size, *size, UINT64_C(1) << (unit / 2 * 10)) && *size >= setting->min)
        return TD_OK;
    return td_fail(err, TD_BAD_SETTING,
                   "'%.100s' is not valid; give a size of at least %" PRIu64 " bytes, such as 512M "
                   "or 2G",
                   text, setting->min);
}

static td_status parse_device(void *field, const td_setting *setting, const char *text,
                              td_error *err)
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

static td_status parse_dtype(void *field, const td_setting *setting, const char *text,
                             td_error *err)
{
    return find_compute_dtype(field, text) ? TD_OK : refuse(setting, text, err);
}

static td_status parse_dtype_rule(void *field, const td_setting *setting, const char *text,
                                  td_error *err)
{
    char *equals = strrchr(text, '='); /* in the config's own copy of the text */
    td_dtype_rule rule = {.glob = text};
    if (!equals || equals == text || !find_compute_dtype(&rule.dtype, equals + 1))
        return refuse(setting, text, err);
    *equals = '\0';
    td_buffer_append(field, &rule, sizeof rule);
    return td_buffer_check(field, err);
}

static td_status parse_isa(void *field, const td_setting *setting, const char *text, td_error *err)
{
    size_t isa = find_word(text, td_isa_names, TD_ISA_COUNT);
    if (isa == TD_ISA_COUNT && strcasecmp(text, "auto") != 0)
        return refuse(setting, text, err);
    *(unsigned *)field = isa < TD_ISA_COUNT ? td_isa_up_to((td_isa)isa) : ~0u;
    return TD_OK;
}

static td_status parse_etag(void *field, const td_setting *setting, const char *text, td_error *err)
{
    static const char *const words[] = {"local", "portable"};
    size_t at = find_word(text, words, TD_COUNT(words));
    *(bool *)field = at == 1;
    return at < TD_COUNT(words) ? TD_OK : refuse(setting, text, err);
}

#define FIELD(member) .field = offsetof(td_config, member)

enum {
    REPORTS = TD_INSPECT | TD_COMPATIBLE | TD_CHECK,
    CONVERTERS = TD_SERVE | TD_CHECK | TD_CONVERT,
    ALL = REPORTS | CONVERTERS,
    DAY = 24 * 60 * 60,
};

// clang-format off
const td_setting td_settings[] = {
    {"dirs", "[NAME=]DIR", parse_text, FIELD(dirs), .commands = TD_SERVE, .is_list = true,
     .help = "A directory or file to serve; the same as an argument."},
    {"demo", NULL, parse_switch, FIELD(demo), .commands = TD_SERVE,
     .help = "Also serve two small generated models, and print curl lines to try."},
    {"listen", "HOST:PORT", parse_text, FIELD(listen), "127.0.0.1:8470", TD_SERVE,
     .help = "The address to listen on. Port 0 picks a free one."},
    {"token-file", "FILE", parse_text, FIELD(token_file), .commands = TD_SERVE,
     .help = "Require one of the bearer tokens in this file, one to a line."},
    {"allow-anonymous", NULL, parse_switch, FIELD(allow_anonymous), .commands = TD_SERVE,
     .help = "Listen beyond loopback without a token."},
    {"allow-links-to", "DIR", parse_text, FIELD(allow_links_to), .commands = ALL, .is_list = true,
     .help = "Follow symbolic links that lead into this directory."},
    {"plugin-dir", "DIR", parse_text, FIELD(plugin_dirs), .commands = ALL, .is_list = true,
     .help = "Read the manifests of importer plugins in this directory."},
    {"etag", "local|portable", parse_etag, FIELD(portable_etags), "local", ALL,
     .help = "portable leaves out ctime and fractions of seconds, so that replicas agree."},
    {"watch", "true|false", parse_switch, FIELD(watch), "true", TD_SERVE,
     .help = "Notice changed files at once, through inotify."},
    {"rescan-interval", "SECONDS", parse_count, FIELD(rescan_interval), "15", TD_SERVE, .max = DAY,
     .help = "Also rescan this often, for changes that inotify misses; 0 means never."},
    {"device", "auto|cpu|cuda[:N]", parse_device, FIELD(device), "auto", TD_SERVE,
     .help = "Who may convert. cuda refuses to start without a working GPU."},
    {"cuda-memory", "SIZE", parse_size, FIELD(cuda_memory), "64M", TD_SERVE, .min = TD_LANE_BYTES,
     .help = "The most GPU memory for conversions, and as much pinned host memory."},
    {"workers", "N", parse_count, FIELD(workers), "0", CONVERTERS, .max = 1024,
     .help = "Conversion threads; 0 means one for each usable core."},
    {"isa", "auto|scalar|avx2|avx512|neon", parse_isa, FIELD(isa_mask), "auto", CONVERTERS,
     .help = "Cap the instruction set. It changes speed, never bytes."},
    {"compute-dtype", "f32|f16|bf16", parse_dtype, FIELD(compute_dtype), .commands = TD_SERVE,
     .help = "What dtype=compute means. Without it: f16 with CUDA, else f32."},
    {"compute-dtype-for", "GLOB=f32|f16|bf16", parse_dtype_rule, FIELD(compute_dtype_for),
     .commands = TD_SERVE, .is_list = true,
     .help = "The same, for models whose id matches. The first match wins."},
    {"staging-cache", "SIZE", parse_size, FIELD(staging_cache), "512M", CONVERTERS,
     .help = "Memory for tensors that must be decoded to be read, such as deflated ones."},
    {"stats-cache", "SIZE", parse_size, FIELD(stats_cache), "64M", TD_SERVE,
     .help = "Memory for the results of stats and diff, about 1K for a tensor."},
    {"max-connections", "N", parse_count, FIELD(max_connections), "4096", TD_SERVE,
     .min = 1, .max = 1000000, .help = "Connections beyond this are closed at once."},
    {"idle-timeout", "SECONDS", parse_count, FIELD(idle_timeout), "60", TD_SERVE,
     .min = 1, .max = DAY, .help = "Close a connection that moves no byte for this long."},
    {"shutdown-timeout", "SECONDS", parse_count, FIELD(shutdown_timeout), "10", TD_SERVE, .max = DAY,
     .help = "How long transfers may go on after SIGTERM."},
    {"json", NULL, parse_switch, FIELD(json), .commands = REPORTS, .flag_only = true,
     .help = "Print JSON."},
    {"family", "FAMILY", parse_text, FIELD(family), .commands = TD_COMPATIBLE, .flag_only = true,
     .help = "Compare with a family, such as sdxl or flux, in place of a base."},
    {"dtype", "f32|f16|bf16|f64[,i64]", parse_text, FIELD(dtype), .commands = TD_CONVERT,
     .flag_only = true, .help = "Convert floats and quantized weights; ,i64 also widens integers."},
    {"match", "GLOB", parse_text, FIELD(match), .commands = TD_CONVERT, .flag_only = true,
     .help = "Write only the tensors whose names match."},
    {"shard", "R/N", parse_text, FIELD(shard), .commands = TD_CONVERT, .flag_only = true,
     .help = "Write tensor-parallel rank R (from 0) of N. Needs --plan or --split."},
    {"plan", "llama", parse_text, FIELD(plan), .commands = TD_CONVERT, .flag_only = true,
     .help = "Cut the tensors that no --split names as this family of models is cut."},
    {"split", "GLOB:AXIS", parse_text, FIELD(splits), .commands = TD_CONVERT, .is_list = true,
     .flag_only = true, .help = "Cut matching tensors on this axis, or none. The first match wins."},
    {"force", NULL, parse_switch, FIELD(force), .commands = TD_CONVERT, .flag_only = true,
     .help = "Overwrite OUT, unless it is a file of the model."},
    {"help", NULL, parse_switch, FIELD(help), .commands = ALL, .flag_only = true,
     .help = "Print this text."},
    {0},
};
// clang-format on
