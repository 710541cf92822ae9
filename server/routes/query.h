/* The query parameters that several routes share. */
#pragma once

#include "core/export/writers.h"
#include "server/http/request.h"

/* The selection, dtype= and device=. */
td_status td_read_ask(td_query *query, const td_request *request, const td_tensor *tensor,
                      td_error *err);
/* The tensor that request->name means, what is asked of it, and the expectations checked. */
td_status td_find_asked_tensor(const td_tensor **tensor, td_query *query, td_request *request,
                               td_error *err);
td_status td_read_device(td_device *device, const td_request *request, td_error *err);
td_status td_read_format(const td_writer **writer, const td_request *request, td_error *err);
/* expect_shape=, expect_elements= and expect_dtype=, which are about the stored tensor. */
td_status td_check_expectations(const td_request *request, const td_tensor *tensor, td_error *err);

/* The sound model that this parameter names, checked against the disk: the router checks only the
 * one in the path. */
td_status td_find_other_model(td_model **other, const td_request *request, const char *key,
                              td_error *err);

/* What dtype=compute means for this model or, given NULL, for those that no rule names. */
td_dtype td_compute_dtype(const td_service *service, const td_model *model);
