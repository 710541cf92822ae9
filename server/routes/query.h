/* The query parameters that several routes share. */
#pragma once

#include "core/form/form.h"
#include "core/view/output.h"
#include "server/http/request.h"

/* Parses strip_prefix=, names= and lora=, and finds the adapters. */
td_status td_read_form(td_form *form, td_request *request, td_error *err);
/* The model in the form that strip_prefix=, names= and lora= ask for. */
td_status td_request_set(const td_tensor_set **set, td_request *request, bool dequantized,
                         td_error *err);
/* Finds the entry of this name. With `wants_values`, a quantized weight is dequantized. Without it,
 * that happens only for a packed weight's logical name, which no stored tensor has. */
td_status td_find_entry(td_entry *entry, td_request *request, td_text name, bool wants_values,
                        td_error *err);
/* Finds the tensor of this name, parses all of `params` except the selection, and checks
 * expect_*. */
td_status td_read_query(td_entry *entry, td_query *query, td_request *request, td_text name,
                        const td_params *params, td_error *err);
/* Parses slice=, rows=, shard= and axis=. If the selection is already set, it is kept, and
 * conflicts with any of them. */
td_status td_read_selection(td_selection *selection, td_request *request, const td_params *params,
                            td_error *err);
td_status td_read_device(td_device *device, const td_request *request, td_error *err);

#define TD_NO_OFFSET UINT64_MAX

/* The entry as `info` describes it under this name. The stored name of a packed weight has the
 * stored shape. Where no run of the file is the tensor, the offset is TD_NO_OFFSET. */
td_tensor td_tensor_as_named(const td_entry *entry, td_text name);
/* expect_shape=, expect_elements= and expect_dtype=. */
td_status td_check_expectations(const td_params *params, const td_tensor *tensor, td_error *err);

/* The readable model that this parameter names, checked against the disk. The router checks only
 * the model in the path. */
td_status td_find_other_model(td_model **other, const td_request *request, const char *key,
                              td_error *err);

/* What dtype=compute means for this model or, given NULL, for those that no rule names. */
td_dtype td_compute_dtype(const td_service *service, const td_model *model);
