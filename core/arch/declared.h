/* The family that a trainer declared in modelspec.architecture. */
#pragma once

#include "core/base/buffer.h"

/* NULL if it names none that we know. Appends to `why` what was declared. */
const char *td_declared_family(const char *declared, td_buffer *why);
