/* Chooses the importer for a file, by its content. The name is used only when no importer
 * recognises the content, so that the file can be listed with an error. */
#pragma once

#include "core/formats/cursor.h"
#include "core/formats/zip.h"

/* How many of a file's first bytes `recognises` is shown, if it has that many. */
enum { TD_HEAD_BYTES = 512 };

typedef struct td_format {
    td_importer importer;
    /* Either may be NULL. The second is tried on zip archives that no `recognises` matched. */
    bool (*recognises)(td_text head);
    bool (*recognises_zip)(const td_zip *zip);
    const char *const *names; /* globs of the file names that it claims; ends with NULL */
    /* The file ends with its last tensor, so a model that starts there was appended to it. This is
     * not so in a zip, whose directory comes last, or in ONNX, where any field may follow. */
    bool ends_with_tensors;
} td_format;

/* A row for each td_format_NAME. Those with a magic number come first. */
// clang-format off
#define TD_FORMATS(ROW) \
    ROW(gguf)           \
    ROW(burnpack)       \
    ROW(pytorch)        \
    ROW(npy)            \
    ROW(npz)            \
    ROW(safetensors)    \
    ROW(onnx)
// clang-format on

#define TD_DECLARE_FORMAT(name) extern const td_format td_format_##name;
TD_FORMATS(TD_DECLARE_FORMAT)

/* These read lists of other files into placements. The catalog knows where to expect them. */
extern const td_importer td_shard_index_importer, td_ollama_manifest_importer;
/* Reads the .metadata of a distributed checkpoint into pieces. */
extern const td_importer td_distributed_importer;

/* Marks a file that is listed with an error, though its format is not known. It reads nothing. */
extern const td_importer td_unknown_importer;

/* Sets *importer, unless it is set already. It stays NULL for a file that is not a model. Fails for
 * what a failed download leaves, such as an HTML page, and for a model inside an archive. */
td_status td_identify(const td_importer **importer, td_cursor *in, td_error *err);
/* By name alone; NULL if no format claims it. */
const td_importer *td_importer_by_name(const char *name);
/* The row of a built-in importer; NULL for any other. */
const td_format *td_format_of(const td_importer *importer);

/* Whether these bytes are certainly the start of a model file. */
bool td_starts_a_model(td_text head);
