/* The formats that a tensor can be sent in. Each adds one output, wrapped, to a view. */
#pragma once

#include "core/view/view.h"

/* A JSON answer is text of unknown length, and so is made whole before it is sent. */
enum { TD_MAX_JSON_ELEMENTS = 256 * 1024 };

typedef struct td_writer {
    const char *name, *content_type;
    td_status (*write)(td_view *view, const td_output *output, td_error *err);
} td_writer;

/* Ends with a NULL name. The first is the default. */
extern const td_writer td_writers[];

/* Says that the format cannot hold the output's type, and what would help. */
td_status td_fail_format(const char *format, const td_output *output, td_error *err);
