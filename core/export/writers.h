/* The formats that one tensor can be sent in. Each adds an output, wrapped, to an empty view. */
#pragma once

#include "core/view/output.h"
#include "core/view/view.h"

typedef struct td_writer {
    const char *name, *content_type;
    td_status (*write)(td_view *view, const td_context *context, td_output output, td_error *err);
} td_writer;

/* Ends with a NULL name. The first is the default. */
extern const td_writer td_writers[];
