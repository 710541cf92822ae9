/* JSON lists with an entry for each tensor, written as text: those of stats, diff and check. */
#pragma once

#include "core/formats/table.h"

/* Starts an item of the list that `text` has open, up to the end of its "name". */
void td_begin_entry(td_buffer *text, const td_tensor *tensor);
/* These append a member after others. A figure that is NaN is not defined, and becomes null. */
void td_append_figure(td_buffer *text, const char *key, double figure);
void td_append_error(td_buffer *text, const td_error *error);
