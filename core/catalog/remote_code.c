#include "core/catalog/remote_code.h"

#include <ctype.h>
#include <limits.h>
#include <stdio.h>

#include "core/model/side_json.h"

static const char configs[] = "config.json tokenizer_config.json *processor_config.json "
                              "feature_extractor_config.json modules.json";

typedef struct search {
    td_buffer *files;
    td_folder *folder;
    json_t *tried; /* a set of paths */
} search;

static td_status add_file(search *s, const char *path, td_error *err)
{
    char top[NAME_MAX + 1];
    snprintf(top, sizeof top, "%.*s", (int)strcspn(path, "/"), path);
    if (!td_folder_entry(s->folder, top) || json_object_get(s->tried, path))
        return TD_OK;
    if (json_object_set_new_nocheck(s->tried, path, json_true()) != 0)
        return td_fail_memory(err);
    td_dirent entry;
    TD_TRY(td_folder_find_file(&entry, s->folder, path, err));
    if (entry.type == TD_ENTRY_FILE || entry.type == TD_ENTRY_UNUSABLE)
        td_buffer_append(s->files, &entry, sizeof entry);
    return td_buffer_check(s->files, err);
}

static bool is_name_character(char c)
{
    return isalnum((unsigned char)c) || c == '_' || c == '-' || c == '.';
}

/* Adds a.b as a/b.py, or as a package, below `package`: "" or a path that ends in '/'. */
static td_status add_module(search *s, td_text package, td_text module, td_error *err)
{
    char path[PATH_MAX];
    size_t length = package.length + module.length;
    if (!module.length || length + sizeof "/__init__.py" > sizeof path)
        return TD_OK;
    memcpy(path, package.data, package.length);
    for (size_t i = 0; i < module.length; i++) {
        char c = module.data[i];
        bool is_empty_part =
            c == '.' && (!i || module.data[i - 1] == '.' || i + 1 == module.length);
        if (!is_name_character(c) || is_empty_part)
            return TD_OK;
        path[package.length + i] = (char)(c == '.' ? '/' : c);
    }
    snprintf(path + length, sizeof path - length, ".py");
    TD_TRY(add_file(s, path, err));
    snprintf(path + length, sizeof path - length, "/__init__.py");
    return add_file(s, path, err);
}

/* ---- Configs ---- */

/* "module.Class", or "org/name--module.Class", where the repo may be this one. */
static td_status add_class(search *s, const json_t *value, td_error *err)
{
    const char *name = json_string_value(value), *dashes = name ? strstr(name, "--") : NULL;
    name = dashes ? dashes + 2 : name;
    const char *dot = name ? strrchr(name, '.') : NULL;
    return dot ? add_module(s, td_text_of(""), (td_text){name, (size_t)(dot - name)}, err) : TD_OK;
}

/* One class, or a tokenizer's slow and fast ones. */
static td_status add_classes(search *s, const json_t *value, td_error *err)
{
    for (size_t i = 0; i < json_array_size(value); i++)
        TD_TRY(add_class(s, json_array_get(value, i), err));
    return add_class(s, value, err);
}

static td_status add_named(search *s, json_t *config, td_error *err)
{
    const char *key;
    json_t *value, *auto_map = json_object_get(config, "auto_map");
    TD_TRY(add_classes(s, auto_map, err));
    json_object_foreach(auto_map, key, value) TD_TRY(add_classes(s, value, err));
    json_t *pipelines = json_object_get(config, "custom_pipelines");
    json_object_foreach(pipelines, key, value)
        TD_TRY(add_class(s, json_object_get(value, "impl"), err));
    for (size_t i = 0; i < json_array_size(config); i++) /* the modules of sentence-transformers */
        TD_TRY(add_class(s, json_object_get(json_array_get(config, i), "type"), err));
    return TD_OK;
}

static td_status read_config(search *s, td_text text, const char *name, td_error *err)
{
    json_t *config;
    TD_TRY(td_side_json_parse(&config, text, name, err));
    td_status status = add_named(s, config, err);
    json_decref(config);
    return status;
}

/* ---- Imports ---- */

/* Skips to the next run of name characters, and takes it. It is empty at the end. */
static td_text next_word(td_text *rest)
{
    size_t start = 0, end;
    while (start < rest->length && !is_name_character(rest->data[start]))
        start++;
    for (end = start; end < rest->length && is_name_character(rest->data[end]);)
        end++;
    td_text word = {rest->data + start, end - start};
    *rest = (td_text){rest->data + end, rest->length - end};
    return word;
}

/* Takes the leading dots off a relative name, and for each one the last part off the importer's
 * path. False if the name is absolute, or leaves the folder. */
static bool take_dots(td_text *package, td_text *module)
{
    size_t dots = 0;
    for (; dots < module->length && module->data[dots] == '.'; dots++) {
        if (!package->length)
            return false;
        const char *slash = memrchr(package->data, '/', package->length - 1);
        package->length = slash ? (size_t)(slash + 1 - package->data) : 0;
    }
    *module = (td_text){module->data + dots, module->length - dots};
    return dots;
}

/* What `from module import` takes may be modules too. */
static td_status add_submodules(search *s, td_text package, td_text module, td_text names,
                                td_error *err)
{
    for (td_text name; (name = next_word(&names)).length;) {
        char full[PATH_MAX];
        snprintf(full, sizeof full, "%.*s%s%.*s", TD_SHOW(module), module.length ? "." : "",
                 TD_SHOW(name));
        if (td_text_is(name, "as"))
            next_word(&names);
        else
            TD_TRY(add_module(s, package, td_text_of(full), err));
    }
    return TD_OK;
}

static td_text without_comment(td_text line)
{
    const char *mark = memchr(line.data, '#', line.length);
    return (td_text){line.data, mark ? (size_t)(mark - line.data) : line.length};
}

/* Line by line, as transformers does. A list of names in parentheses may go on for several. */
static td_status read_imports(search *s, td_text text, const char *importer, td_error *err)
{
    for (td_text line; td_text_next(&line, &text, '\n');) {
        line = td_text_trim(without_comment(line));
        if (!td_text_starts_with(line, td_text_of("from")))
            continue;
        td_text from = next_word(&line), module = next_word(&line), package = td_text_of(importer);
        if (!td_text_is(from, "from") || !td_text_is(next_word(&line), "import") ||
            !take_dots(&package, &module))
            continue;
        TD_TRY(add_module(s, package, module, err));
        TD_TRY(add_submodules(s, package, module, line, err));
        bool is_list = memchr(line.data, '(', line.length);
        while (is_list && !memchr(line.data, ')', line.length) &&
               td_text_next(&line, &text, '\n')) {
            line = without_comment(line);
            TD_TRY(add_submodules(s, package, module, line, err));
        }
    }
    return TD_OK;
}

/* A file that is invalid or is changing names nothing. */
static td_status read_file(search *s, td_file file, td_error *err)
{
    bool is_code = td_ends_with(file.name, ".py");
    if (!is_code && !td_matches_any(file.name, configs))
        return TD_OK;
    td_buffer text = {0};
    td_status status = td_side_file_read(&text, &file, err);
    if (status == TD_OK)
        status = (is_code ? read_imports : read_config)(s, td_text_skip_bom(td_text_in(&text)),
                                                        file.name, err);
    td_buffer_free(&text);
    return status == TD_NO_MEMORY || status == TD_IO_ERROR ? status : TD_OK;
}

static td_status follow_files(search *s, td_error *err)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(s->files, td_dirent); i++)
        if (json_object_set_new_nocheck(s->tried, TD_ITEMS(s->files, td_dirent)[i].file.name,
                                        json_true()) != 0)
            return td_fail_memory(err);
    for (size_t i = 0; i < TD_ITEM_COUNT(s->files, td_dirent); i++) /* the list grows meanwhile */
        if (TD_ITEMS(s->files, td_dirent)[i].type == TD_ENTRY_FILE)
            TD_TRY(read_file(s, TD_ITEMS(s->files, td_dirent)[i].file, err));
    return TD_OK;
}

td_status td_find_remote_code(td_buffer *files, td_folder *folder, td_error *err)
{
    bool has_code = false;
    for (size_t i = 0; i < folder->count; i++)
        has_code |= td_ends_with(folder->entries[i].file.name, ".py");
    if (!has_code || !files->length)
        return TD_OK;
    search s = {files, folder, json_object()};
    td_status status = s.tried ? follow_files(&s, err) : td_fail_memory(err);
    json_decref(s.tried);
    return status;
}
