#include "core/formats/registry.h"

#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <strings.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/plugins.h"

#define ADDRESS(name) &td_format_##name,
static const td_format *const formats[] = {TD_FORMATS(ADDRESS)};

/* How files start that have the name of a model and are something else. */
static const struct {
    const char *start, *explanation;
} non_models[] = {
#define WEB_PAGE "an HTML page, not a model: a login or error page was saved; download it again"
#define OLD_GGML "in a ggml format from before GGUF; convert it to GGUF with llama.cpp"
    {"version https://git-lfs", "a Git LFS pointer, not the weights; run `git lfs pull`"},
    {"<!doctype html", WEB_PAGE},
    {"<html", WEB_PAGE},
    {"<?xml", "an XML error page, not a model; download it again"},
    {"{\"error\"", "a server's JSON error message, not a model; download it again"},
    {"/annex/objects/", "a git-annex pointer, not the weights; run `git annex get`"},
    {"lmgg", OLD_GGML},
    {"fmgg", OLD_GGML},
    {"tjgg", OLD_GGML},
#define COMPRESSED(program) "compressed; unpack it with " program
    {"\x1F\x8B\x08", COMPRESSED("gunzip")},
    {"\x28\xB5\x2F\xFD", COMPRESSED("unzstd")},
    {"\xFD\x37zXZ", COMPRESSED("unxz")},
    {"BZh9", COMPRESSED("bunzip2")},
    {"7z\xBC\xAF", COMPRESSED("7z")},
};

/* Names of archives that usually hold a model, and the extensions of archives. */
static const char *const model_archives[] = {"*.nemo", "*.qnemo", "*.mar", "model.tar",
                                             "model.tgz"};
static const char *const archive_endings[] = {".gz", ".zst", ".xz", ".bz2", ".7z", ".tgz", ".tar"};

const td_importer td_unknown_importer = {.format = NULL};

const td_importer *td_importer_by_name(const char *name)
{
    for (size_t f = 0; f < TD_COUNT(formats); f++)
        for (const char *const *glob = formats[f]->names; *glob; glob++)
            if (fnmatch(*glob, td_base_name(name), FNM_CASEFOLD) == 0)
                return &formats[f]->importer;
    return NULL;
}

const td_format *td_format_of(const td_importer *importer)
{
    for (size_t f = 0; f < TD_COUNT(formats); f++)
        if (importer == &formats[f]->importer)
            return formats[f];
    return NULL;
}

static bool is_named_as_archive(const char *file_name)
{
    char name[NAME_MAX + 1];
    snprintf(name, sizeof name, "%s", file_name);
    for (size_t ending = 0; ending <= TD_COUNT(archive_endings); ending++) {
        for (size_t i = 0; i < TD_COUNT(model_archives); i++)
            if (fnmatch(model_archives[i], name, FNM_CASEFOLD) == 0)
                return true;
        if (ending < TD_COUNT(archive_endings) && td_ends_with(name, archive_endings[ending]))
            *strrchr(name, '.') = '\0';
    }
    /* Not "x.npy.gz": a data set may have thousands, and each would be listed as an error. */
    return td_importer_by_name(name) && !td_ends_with(name, ".npy");
}

static td_status reject_non_model(td_text head, td_error *err)
{
    if (!head.length)
        return td_fail(err, TD_INVALID_MODEL,
                       "the file is empty (0 bytes); wait for the download, or download it again");
    head = td_text_trim(td_text_skip_bom(head));
    for (size_t i = 0; i < TD_COUNT(non_models); i++) {
        size_t length = strlen(non_models[i].start);
        if (head.length >= length && strncasecmp(head.data, non_models[i].start, length) == 0)
            return td_fail(err, TD_INVALID_MODEL, "the file is %s", non_models[i].explanation);
    }
    return TD_OK;
}

static const td_importer *recognise(td_text head)
{
    for (size_t f = 0; f < TD_COUNT(formats); f++)
        if (formats[f]->recognises && formats[f]->recognises(head))
            return &formats[f]->importer;
    return NULL;
}

/* Uses a cursor of its own, so that a broken archive does not put the caller's in error. */
static td_status recognise_zip(const td_importer **importer, const td_cursor *file, td_error *err)
{
    td_cursor in;
    td_cursor_init(&in, file->file, file->fd);
    td_zip zip = {0};
    td_status status = td_importer_result(td_zip_read(&zip, &in, err), &in, err);
    for (size_t f = 0; status == TD_OK && !*importer && f < TD_COUNT(formats); f++)
        if (formats[f]->recognises_zip && formats[f]->recognises_zip(&zip))
            *importer = &formats[f]->importer;
    td_zip_free(&zip);
    td_cursor_free(&in);
    return status == TD_INVALID_MODEL ? TD_OK : status;
}

static td_status identify_by_content(const td_importer **importer, td_cursor *in, td_text head,
                                     td_error *err)
{
    /* A plugin that matches both name and content comes before the built-in formats. */
    TD_TRY(td_plugins_find(importer, in, TD_BY_SIGNATURE | TD_BY_EXTENSION, err));
    if (!*importer)
        *importer = recognise(head);
    if (!*importer && td_is_zip(head))
        TD_TRY(recognise_zip(importer, in, err));
    return td_plugins_find(importer, in, TD_BY_SIGNATURE, err);
}

td_status td_identify(const td_importer **importer, td_cursor *in, td_error *err)
{
    td_text head = td_cursor_peek(in, TD_HEAD_BYTES);
    head.length = td_min(head.length, TD_HEAD_BYTES);
    if (!*importer && td_ends_with(td_cursor_name(in), ".distcp")) {
        *importer = &td_format_pytorch.importer;
        return td_fail_dcp(err);
    }
    if (!*importer) {
        TD_TRY(identify_by_content(importer, in, head, err));
        if (*importer)
            return TD_OK;
        TD_TRY(td_plugins_find(importer, in, TD_BY_EXTENSION, err));
    }
    if (!*importer)
        *importer = td_importer_by_name(td_cursor_name(in));
    TD_TRY(td_cursor_check(in, err));
    if (*importer)
        return reject_non_model(head, err);
    if (!is_named_as_archive(td_cursor_name(in)))
        return TD_OK;
    *importer = &td_unknown_importer;
    return td_fail(err, TD_INVALID_MODEL,
                   "the file is an archive, and tensord reads no model inside one; unpack it "
                   "(a .nemo file with tar, a .mar file with unzip)");
}

bool td_starts_a_model(td_text head)
{
    enum { MIN_FILE_BYTES = 16 };
    head.length = td_min(head.length, TD_HEAD_BYTES);
    const td_importer *importer = recognise(head);
    return head.length >= MIN_FILE_BYTES &&
           (td_is_zip(head) || (importer && importer != &td_format_onnx.importer));
}
