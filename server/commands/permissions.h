/* Who may read a file that is made from a model. */
#pragma once

#include "core/model/model.h"

/* Gives a file that is its owner's alone the mode that a new file at `path` would get, or that the
 * file there has, less any reader who cannot read the model. On any failure it stays private. */
void td_limit_readers(int fd, const char *path, const td_model *model);
