#include "core/formats/plugins.h"

#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <jansson.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

#include "core/base/arena.h"
#include "core/base/log.h"
#include "core/base/util.h"
#include "core/json/parse.h"

enum { MAX_SIGNATURE_BYTES = 64, MAX_MANIFEST_BYTES = 64 * 1024, MAX_FORMAT_BYTES = 32 };

typedef struct signature {
    uint64_t offset;
    size_t length;
    uint8_t bytes[MAX_SIGNATURE_BYTES];
} signature;

typedef struct plugin {
    const char *manifest, *library;
    json_int_t abi;
    td_buffer extensions, signatures;
    td_importer importer; /* only `format`, until it is loaded */
    bool loaded;
    td_error error;
} plugin;

static struct {
    td_buffer list; /* plugin */
    td_arena arena;
    pthread_mutex_t loading;
} plugins = {.loading = PTHREAD_MUTEX_INITIALIZER};

/* ---- Manifests ---- */

static bool parse_signature(signature *s, json_t *json)
{
    json_int_t offset = 0;
    const char *hex;
    if (json_unpack(json, "{s?I ss}", "offset", &offset, "hex", &hex) != 0 || offset < 0)
        return false;
    *s = (signature){(uint64_t)offset, strlen(hex) / 2, {0}};
    if (!s->length || s->length > sizeof s->bytes || hex[2 * s->length])
        return false;
    for (size_t i = 0; i < s->length; i++) {
        int high = td_hex_digit(hex[2 * i]), low = td_hex_digit(hex[2 * i + 1]);
        if (high < 0 || low < 0)
            return false;
        s->bytes[i] = (uint8_t)(high << 4 | low);
    }
    return true;
}

static td_status read_matchers(plugin *p, json_t *extensions, json_t *signatures, td_error *err)
{
    for (size_t i = 0; i < json_array_size(extensions); i++) {
        const char *text = json_string_value(json_array_get(extensions, i));
        if (!text || text[0] != '.' || !text[1])
            return td_fail(err, TD_BAD_SETTING, "write each extension with its dot, as \".demo\"");
        text = td_arena_printf(&plugins.arena, "%s", text);
        td_buffer_append(&p->extensions, &text, sizeof text);
    }
    for (size_t i = 0; i < json_array_size(signatures); i++) {
        signature s;
        if (!parse_signature(&s, json_array_get(signatures, i)))
            return td_fail(err, TD_BAD_SETTING,
                           "write each signature as {\"offset\": 0, \"hex\": \"44454d4f\"}, of up "
                           "to %d bytes",
                           MAX_SIGNATURE_BYTES);
        td_buffer_append(&p->signatures, &s, sizeof s);
    }
    if (p->extensions.failed || p->signatures.failed)
        return td_fail_memory(err);
    if (!p->extensions.length && !p->signatures.length)
        return td_fail(err, TD_BAD_SETTING, "it needs a list of extensions or of signatures");
    return TD_OK;
}

static td_status read_fields(plugin *p, json_t *json, const char *directory, td_error *err)
{
    const char *format, *library;
    json_t *extensions = NULL, *signatures = NULL;
    json_error_t problem;
    if (json_unpack_ex(json, &problem, 0, "{sI ss ss s?o s?o}", "abi", &p->abi, "format", &format,
                       "library", &library, "extensions", &extensions, "signatures", &signatures))
        return td_fail(err, TD_BAD_SETTING, "%s; it needs abi, format and library", problem.text);
    size_t length =
        strspn(format, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");
    if (!length || length > MAX_FORMAT_BYTES || format[length])
        return td_fail(err, TD_BAD_SETTING, "its format must be a word of up to %d letters",
                       MAX_FORMAT_BYTES);
    TD_TRY(read_matchers(p, extensions, signatures, err));

    /* Always a path, so that dlopen never searches. */
    p->library = library[0] == '/' ? td_arena_printf(&plugins.arena, "%s", library)
                                   : td_arena_printf(&plugins.arena, "%s/%s", directory, library);
    p->importer.format = td_arena_printf(&plugins.arena, "%s", format);
    return TD_OK;
}

static td_status read_manifest(plugin *p, const char *directory, td_error *err)
{
    struct stat info;
    if (stat(p->manifest, &info) != 0 || !S_ISREG(info.st_mode) ||
        info.st_size > MAX_MANIFEST_BYTES)
        return td_fail(err, TD_BAD_SETTING, "it is not a file of up to %d bytes",
                       MAX_MANIFEST_BYTES);
    FILE *file = fopen(p->manifest, "re");
    if (!file)
        return td_fail_errno(err, errno, "cannot read it");
    char bytes[MAX_MANIFEST_BYTES];
    td_text text = {bytes, fread(bytes, 1, sizeof bytes, file)};
    fclose(file);

    td_json_error error;
    json_t *json;
    TD_TRY(td_json_parse(&json, &error, text, 0, TD_JSON_SMALL_BUDGET, err));
    if (!json)
        return td_fail(err, TD_BAD_SETTING, "line %zu is not UTF-8 JSON: %s", error.line,
                       error.text);
    td_status status = read_fields(p, json, directory, err);
    json_decref(json);
    return status;
}

static int is_manifest(const struct dirent *entry)
{
    return entry->d_name[0] != '.' && td_ends_with(entry->d_name, ".json");
}

td_status td_plugins_add_directory(const char *directory, td_error *err)
{
    struct dirent **entries;
    int count = scandir(directory, &entries, is_manifest, alphasort);
    if (count < 0) {
        td_fail_errno(err, errno, "--plugin-dir: cannot read '%s'", directory);
        return err->code = TD_BAD_SETTING;
    }
    for (int i = 0; i < count; i++) {
        plugin p = {.manifest =
                        td_arena_printf(&plugins.arena, "%s/%s", directory, entries[i]->d_name)};
        if (p.manifest && read_manifest(&p, directory, &p.error) != TD_OK)
            td_log("ignoring the plugin manifest %s: %s", p.manifest, p.error.message);
        td_buffer_append(&plugins.list, &p, sizeof p);
        free(entries[i]);
    }
    free(entries);
    TD_TRY(td_buffer_check(&plugins.list, err));
    return td_arena_check(&plugins.arena, err);
}

/* ---- Loading ---- */

static td_status fail_abi(json_int_t abi, td_error *err)
{
    return td_fail(err, TD_INVALID_MODEL,
                   "it is for plugin ABI %" JSON_INTEGER_FORMAT ", and this tensord has ABI %d",
                   abi, TD_PLUGIN_ABI);
}

/* dlerror gives only text, so a temporary failure is recognised by its wording. */
static td_status fail_to_open(const char *reason, td_error *err)
{
    static const char *const passing[] = {
        "out of memory",       "Cannot allocate memory",
        "Too many open files", "Too many open files in system",
        "Input/output error",  "failed to map segment from shared object"};
    for (size_t i = 0; i < TD_COUNT(passing); i++)
        if (td_ends_with(reason, passing[i]))
            return td_fail(err, TD_IO_ERROR, "cannot load its plugin: %s", reason);
    return td_fail(err, TD_INVALID_MODEL, "%s", reason);
}

static td_status load(plugin *p, td_error *err)
{
    if (p->abi != TD_PLUGIN_ABI)
        return fail_abi(p->abi, err);
    /* Never closed: tables point into it. RTLD_NOW turns a missing function into an error here. */
    void *library = dlopen(p->library, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return fail_to_open(dlerror(), err);
    const td_importer *exported = dlsym(library, "td_plugin");
    if (!exported)
        return td_fail(err, TD_INVALID_MODEL, "its library lacks the symbol td_plugin");
    if (exported->abi != TD_PLUGIN_ABI)
        return fail_abi(exported->abi, err);

    td_importer importer = {0};
    memcpy(&importer, exported,
           td_min(exported->struct_size, sizeof importer) / sizeof(void *) * sizeof(void *));
    if (!importer.read_table)
        return td_fail(err, TD_INVALID_MODEL, "its td_plugin lacks struct_size or read_table");
    importer.format = p->importer.format;
    p->importer = importer;
    p->loaded = true;
    return TD_OK;
}

static bool has_extension(const plugin *p, const char *name)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&p->extensions, const char *); i++) {
        const char *extension = TD_ITEMS(&p->extensions, const char *)[i];
        if (strlen(name) > strlen(extension) &&
            strcasecmp(name + strlen(name) - strlen(extension), extension) == 0)
            return true;
    }
    return false;
}

static td_status has_signature(bool *has, const plugin *p, const td_cursor *in, td_error *err)
{
    *has = false;
    for (size_t i = 0; i < TD_ITEM_COUNT(&p->signatures, signature) && !*has; i++) {
        const signature *s = &TD_ITEMS(&p->signatures, signature)[i];
        uint8_t found[MAX_SIGNATURE_BYTES];
        if (s->offset + s->length > td_cursor_size(in))
            continue;
        TD_TRY(td_file_read(found, in->file, in->fd, s->offset, s->length, err));
        *has = memcmp(found, s->bytes, s->length) == 0;
    }
    return TD_OK;
}

td_status td_plugins_find(const td_importer **importer, const td_cursor *in, unsigned ways,
                          td_error *err)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&plugins.list, plugin) && !*importer; i++) {
        plugin *p = &TD_ITEMS(&plugins.list, plugin)[i];
        bool matches =
            p->library && (!(ways & TD_BY_EXTENSION) || has_extension(p, td_cursor_name(in)));
        if (matches && ways & TD_BY_SIGNATURE)
            TD_TRY(has_signature(&matches, p, in, err));
        if (!matches)
            continue;
        *importer = &p->importer;
        pthread_mutex_lock(&plugins.loading);
        td_status status = p->loaded || p->error.code ? p->error.code : load(p, &p->error);
        if (status == TD_IO_ERROR) { /* to be tried again */
            *err = p->error;
            p->error.code = TD_OK;
        }
        pthread_mutex_unlock(&plugins.loading);
        if (status == TD_IO_ERROR)
            return status;
        if (status != TD_OK)
            return td_fail(err, status,
                           "the plugin for %s cannot be used: %s; rebuild it, and "
                           "restart tensord",
                           p->importer.format, p->error.message);
    }
    return TD_OK;
}

bool td_plugins_state(td_plugin_state *state, size_t index)
{
    if (index >= TD_ITEM_COUNT(&plugins.list, plugin))
        return false;
    const plugin *p = &TD_ITEMS(&plugins.list, plugin)[index];
    pthread_mutex_lock(&plugins.loading);
    *state = (td_plugin_state){td_base_name(p->manifest), p->importer.format, p->loaded,
                               p->error.code ? p->error.message : NULL};
    pthread_mutex_unlock(&plugins.loading);
    return true;
}
