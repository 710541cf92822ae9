/* The JSON files beside a model, such as config.json, as Python reads and writes them: perhaps with
 * a byte order mark, and with Infinity, NaN and numbers of any size. In the tree such a number is a
 * string that starts with a NUL, and it is written back as it was. */
#pragma once

#include <jansson.h>

#include "core/model/model.h"

/* What is wrong with the file itself is TD_INVALID_MODEL. */

/* *text stays empty if the model lists no such file. */
td_status td_side_text_read(td_buffer *text, const td_model *model, const char *name,
                            td_error *err);
/* `what` names the text in an error. */
td_status td_side_json_parse(json_t **root, td_text text, const char *what, td_error *err);
/* Both steps. *root is NULL if the file is absent or empty. */
td_status td_side_json_read(json_t **root, const td_model *model, const char *name, td_error *err);

/* Indented, with keys in their order. */
void td_side_json_append(td_buffer *out, json_t *root);
