/* Who may read a file that is made from models. */
#pragma once

#include "core/model/model.h"

/* Sets the mode of a file that is still private. It gets the mode of the file at `path`, or that of
 * a new file there, without access for anyone who cannot read all the models. On any failure it
 * stays private. */
void td_limit_readers(int fd, const char *path, td_model *const *models, size_t count);
