/* Models, tensors and fits as JSON, for routes and commands alike. All return NULL without memory.
 */
#pragma once

#include <jansson.h>

#include "core/catalog/snapshot.h"
#include "core/fit/fit.h"
#include "server/routes/listing.h"

json_t *td_describe_tensor(const td_model *model, const td_tensor *tensor);
json_t *td_describe_warnings(const td_model *model);
/* The summary, with its files and warnings. */
json_t *td_describe_model(const td_snapshot *snapshot, const td_model *model);
/* Writes the answer of GET /models into the page. With a `kind`, only models of that kind. */
void td_describe_catalog(td_listing *listing, const td_snapshot *snapshot, const char *kind);
/* The answer of GET /models/{id}/compatible. */
json_t *td_describe_fit(const td_fit *fit);
