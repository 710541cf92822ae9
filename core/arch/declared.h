/* The family that a trainer declared in modelspec.architecture. */
#pragma once

#include "core/formats/table.h"

/* NULL if it names none that we know. Appends to `why` what was declared, if anything was; a
 * shortage marks `why` as failed. */
const char *td_declared_family(const td_table *table, td_buffer *why);
