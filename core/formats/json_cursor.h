/* Reads JSON from a cursor, for safetensors headers, shard indexes and manifests. */
#pragma once

#include "core/formats/cursor.h"
#include "core/json/reader.h"

/* The text is the next `length` bytes of the cursor. */
void td_json_open(td_json_reader *json, td_cursor *in, uint64_t length);
/* The text is the whole file. */
td_status td_json_open_file(td_json_reader *json, td_cursor *in, td_error *err);
/* Checks that only padding is left, and frees the reader. Returns its error, or else `status`. */
td_status td_json_close(td_json_reader *json, td_status status, td_error *err);

/* Reads any value, and reports it to `out` unless that is NULL. */
void td_json_read_value(td_json_reader *json, td_meta *out);
