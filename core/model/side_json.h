/* The JSON files beside a model, such as config.json, as Python reads and writes them. Infinity,
 * NaN and huge numbers are written back as they were: see TD_JSON_PYTHON_NUMBERS. */
#pragma once

#include <jansson.h>

#include "core/model/model.h"

/* A file that is invalid, or past a limit, fails with TD_INVALID_MODEL. */

td_status td_side_file_read(td_buffer *text, const td_file *file, td_error *err);
/* *text stays empty if the model lists no such file. */
td_status td_side_text_read(td_buffer *text, const td_model *model, const char *name,
                            td_error *err);
/* `what` names the text in an error. */
td_status td_side_json_parse(json_t **root, td_text text, const char *what, td_error *err);
/* Reads and parses. *root is NULL if the file is absent or empty. */
td_status td_side_json_read(json_t **root, const td_model *model, const char *name, td_error *err);
/* The most memory that parsing a text of this length takes. */
uint64_t td_side_text_memory(size_t length);
/* The most memory that reading all of the model's configs takes. */
uint64_t td_side_json_memory(const td_model *model);

/* Indented, with keys in their order. */
void td_side_json_append(td_buffer *out, json_t *root);
