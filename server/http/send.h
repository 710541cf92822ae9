/* What every binary route shares: range=, the ETag and its conditions, Range and HEAD. */
#pragma once

#include "server/http/request.h"

/* Adds the route's bytes to the view, hashes what decides them given the model's revision, and sets
 * the route's own headers and *content_type. */
typedef td_status td_plan_fn(td_view *view, td_hash *identity, const char **content_type,
                             td_request *request, td_error *err);

td_status td_send_view(td_request *request, td_plan_fn *plan, td_error *err);

/* For a route that makes its own view and tag, and has no range=. Takes the view. A NULL content
 * type means plain bytes. */
td_status td_send_tagged(td_request *request, td_view *view, const char *tag,
                         const char *content_type, td_error *err);
