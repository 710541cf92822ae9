/* Responses that are not views: JSON and errors. */
#pragma once

#include <jansson.h>

#include "server/http/request.h"

/* About the most memory that one small object of a JSON response takes, as a tree and as text. */
enum { TD_JSON_ITEM_BYTES = 1024 };

/* Takes ownership of the response, which is NULL if memory ran out, and adds the headers. */
td_status td_respond(td_request *request, unsigned status, struct MHD_Response *response,
                     td_error *err);

/* These take ownership of the text or the value. Long JSON or XML counts as buffer memory; other
 * text must be short. */
td_status td_respond_text(td_request *request, const char *content_type, td_buffer *text,
                          td_error *err);
td_status td_respond_xml(td_request *request, td_buffer *text, td_error *err);
td_status td_respond_json(td_request *request, json_t *value, td_error *err);
/* Takes ownership of the text. Sends it if `status` is TD_OK, and otherwise returns `status`. */
td_status td_respond_json_if(td_status status, td_request *request, td_buffer *text, td_error *err);
/* Leaves no response if even this fails, and the connection is then closed. */
void td_respond_error(td_request *request, const td_error *error);

/* As clients see it, such as "model_not_found"; NULL for TD_OK. */
const char *td_error_code(td_status code);
/* {"code": ..., "message": ...} */
json_t *td_error_json(td_status code, const char *message);
