/* The files that are built into the program: server/web and server/openapi.json. */
#pragma once

#include "core/base/text.h"

typedef struct td_embedded {
    const char *path; /* below server/; NULL ends the table */
    const char *etag;
    td_text bytes;
} td_embedded;

extern const td_embedded td_embedded_files[];
