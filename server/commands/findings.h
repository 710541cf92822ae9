/* What a check has found, as lines of text. */
#pragma once

#include "server/routes/check.h"

td_append_finding_fn td_append_tensor_line;
/* The model's warnings, and then its verdict. */
void td_append_model_lines(td_buffer *text, const td_model *model, const td_checker *t);
