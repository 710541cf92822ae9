/* The one way to send a view: range=, the ETag and its conditions, Range, HEAD and admission. */
#pragma once

#include "server/http/request.h"

typedef struct td_body {
    const td_view *view; /* which the request's context keeps alive */
    const char *tag;     /* for the ETag; NULL: td_view_tag with the revision of request->model */
    const char *content_type; /* NULL: application/octet-stream */
    td_device device;         /* that the client asked for */
} td_body;

/* Of a model's file, for td_body. */
static inline const char *td_content_type_of(const char *name)
{
    return td_ends_with(name, ".json") ? "application/json" : NULL;
}

td_status td_send(td_request *request, td_body body, td_error *err);
/* Sends one of the model's files as it is stored. `tag` is as in td_body. */
td_status td_send_file(td_request *request, const td_file *file, const char *tag, td_error *err);
