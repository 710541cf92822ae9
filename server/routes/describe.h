/* Models and fits as JSON, for routes and commands alike. A json_t is NULL when out of memory. */
#pragma once

#include <jansson.h>

#include "core/catalog/snapshot.h"
#include "core/fit/fit.h"
#include "server/routes/listing.h"

json_t *td_describe_warnings(const td_model *model);
/* The summary, with its files and warnings. */
json_t *td_describe_model(const td_snapshot *snapshot, const td_model *model);
/* Writes the body of GET /models. Given a `kind`, it lists only models of that kind. Given a
 * `request`, it admits that request for the text's memory. Only that admission can fail. */
td_status td_describe_catalog(td_listing *listing, const td_snapshot *snapshot, const char *kind,
                              td_request *request, td_error *err);
/* The body of GET /models/{id}/compatible. */
json_t *td_describe_fit(const td_fit *fit);
