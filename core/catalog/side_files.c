#include "core/catalog/side_files.h"

#include <ctype.h>

#include "core/catalog/remote_code.h"
#include "core/model/names.h"
#include "core/model/side_json.h"

/* A folder may hold thousands of models, and each has its own copy of the list. */
enum { MAX_FILES_OF_MODELS = 256 };

/* ---- The Trainer's arguments, which are pickled with any token that it was given ---- */

/* Whether some key that ends in "hub_token" has a value. A pickle has, in order: the key, a note
 * to remember it ('q' and one byte, 'r' and four, or 0x94), and 'N' for None. */
static bool sets_hub_token(td_text pickle)
{
    static const char key[] = "hub_token";
    const char *at = pickle.data, *end = at + pickle.length;
    while ((at = memmem(at, (size_t)(end - at), key, strlen(key)))) {
        at += strlen(key);
        size_t note = at == end ? 0 : *at == 'q' ? 2 : *at == 'r' ? 5 : *at == '\x94';
        if ((size_t)(end - at) <= note || at[note] != 'N')
            return true;
    }
    return false;
}

/* Scripts add fields of their own. */
static bool holds_hub_token(td_text text)
{
    enum { TOKEN_LETTERS = 34 };
    const char *at = text.data, *end = at + text.length;
    while ((at = memmem(at, (size_t)(end - at), "hf_", 3))) {
        const char *letters = at += 3;
        while (at < end && isalnum((unsigned char)*at))
            at++;
        if (at - letters >= TOKEN_LETTERS)
            return true;
    }
    return false;
}

static td_status withhold_if_secret(td_dirent *entry, td_section *section, td_error *err)
{
    td_buffer bytes = {0};
    td_status status = td_side_file_read(&bytes, &entry->file, err);
    if (status != TD_OK)
        entry->problem = "is not served, since it cannot be searched for tokens";
    else if (sets_hub_token(td_text_in(&bytes)) || holds_hub_token(td_text_in(&bytes)))
        entry->problem = "is not served, since it holds a Hub token; resuming does not need it";
    if (entry->problem)
        entry->type = TD_ENTRY_UNUSABLE;
    td_buffer_free(&bytes);
    section->is_unwatched |= status == TD_IO_ERROR;
    return status == TD_NO_MEMORY ? status : TD_OK;
}

/* ---- The lists ---- */

static td_status add_training_file(td_side_files *files, td_folder *folder, td_dirent entry,
                                   td_error *err)
{
    if (entry.type == TD_ENTRY_FILE && strcmp(entry.file.name, "training_args.bin") == 0)
        TD_TRY(withhold_if_secret(&entry, folder->section, err));
    /* The models carry the warning about a file that is not served. */
    td_buffer *list = entry.type == TD_ENTRY_FILE ? &files->of_repo : &files->of_models;
    td_buffer_append(list, &entry, sizeof entry);
    return td_buffer_check(list, err);
}

/* Past the limit, models keep only the files that tensord itself reads. */
static td_status move_surplus(td_side_files *files, td_error *err)
{
    static const char always[] =
        "config.json generation_config.json adapter_config.json params.json quant*_config.json "
        "hf_quant_config.json tokenizer.json tokenizer.model tokenizer_config.json vocab.json "
        "merges.txt added_tokens.json special_tokens_map.json chat_template.j*";
    td_dirent *entries = TD_ITEMS(&files->of_models, td_dirent);
    size_t kept = 0;
    for (size_t i = 0; i < TD_ITEM_COUNT(&files->of_models, td_dirent); i++) {
        if (i < MAX_FILES_OF_MODELS || td_matches_any(entries[i].file.name, always))
            entries[kept++] = entries[i];
        else
            td_buffer_append(&files->of_repo, &entries[i], sizeof entries[i]);
    }
    td_buffer_truncate(&files->of_models, kept * sizeof *entries);
    return td_buffer_check(&files->of_repo, err);
}

static td_status fail_if_unknown(const td_buffer *list, td_error *err)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(list, td_dirent); i++) {
        const td_dirent *entry = &TD_ITEMS(list, td_dirent)[i];
        if (entry->is_unknown)
            return td_fail(err, TD_IO_ERROR, "%.400s %s", entry->file.name, entry->problem);
    }
    return TD_OK;
}

/* A read error is kept as the fault, and the folder is read again until that has passed. */
static td_status add_code(td_side_files *files, td_folder *folder, td_error *err)
{
    td_status status = td_find_remote_code(&files->of_models, folder, err);
    if (status == TD_OK)
        status = fail_if_unknown(&files->of_models, err);
    if (status != TD_IO_ERROR)
        return status;
    files->fault = *err;
    folder->section->is_unsettled = true;
    return TD_OK;
}

td_status td_side_files_find(td_side_files *files, td_folder *folder, const char *name,
                             td_error *err)
{
    bool holds_templates = strcmp(name, "additional_chat_templates") == 0;
    for (size_t i = 0; i < folder->count; i++) {
        const td_dirent *entry = &folder->entries[i];
        if (td_is_side_file(entry->file.name) ||
            (holds_templates && td_ends_with(entry->file.name, ".jinja")))
            td_buffer_append(&files->of_models, entry, sizeof *entry);
    }
    TD_TRY(td_buffer_check(&files->of_models, err));
    TD_TRY(add_code(files, folder, err));
    if (folder->root->only) /* the repo then has the named models alone */
        return TD_OK;
    for (size_t i = 0; i < folder->count; i++)
        if (td_is_training_file(folder->entries[i].file.name))
            TD_TRY(add_training_file(files, folder, folder->entries[i], err));
    return move_surplus(files, err);
}

void td_side_files_free(td_side_files *files)
{
    td_buffer_free(&files->of_models);
    td_buffer_free(&files->of_repo);
}
