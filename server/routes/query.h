/* The query parameters that several routes share. */
#pragma once

#include "core/view/output.h"
#include "server/http/request.h"

/* The tensor set that the request is about. */
td_status td_request_set(const td_tensor_set **set, td_request *request, bool dequantized,
                         td_error *err);
/* The entry of this name, which is dequantized if it is a weight and `wants_values`. Without that,
 * only a packed weight's logical name leads to one, for want of a stored tensor of that name. */
td_status td_find_entry(td_entry *entry, td_request *request, td_text name, bool wants_values,
                        td_error *err);
/* The tensor that a name means, and what `params` ask of it besides a selection. Checks expect_*.
 */
td_status td_read_query(td_entry *entry, td_query *query, td_request *request, td_text name,
                        const td_params *params, td_error *err);
/* slice=, rows=, shard= and axis=. A selection that is not TD_SELECT_ALL stays, and counts as one.
 */
td_status td_read_selection(td_selection *selection, td_request *request, const td_params *params,
                            td_error *err);
td_status td_read_device(td_device *device, const td_request *request, td_error *err);

/* The entry as `info` describes it under this name: a stored name has the stored shape. */
td_tensor td_tensor_as_named(const td_entry *entry, td_text name);
/* expect_shape=, expect_elements= and expect_dtype=. */
td_status td_check_expectations(const td_params *params, const td_tensor *named, td_error *err);

/* The sound model that this parameter names, checked against the disk: the router checks only the
 * one in the path. */
td_status td_find_other_model(td_model **other, const td_request *request, const char *key,
                              td_error *err);

/* What dtype=compute means for this model or, given NULL, for those that no rule names. */
td_dtype td_compute_dtype(const td_service *service, const td_model *model);
