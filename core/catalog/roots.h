/* What is served: the directories and files named on the command line. */
#pragma once

#include "core/base/arena.h"
#include "core/base/buffer.h"

typedef struct td_root {
    const char *directory;
    void *only;         /* a tsearch tree of the files in it that were named; NULL for all */
    const char *prefix; /* of its ids: "" or "NAME/" */
    const char *alias;  /* of main weights that lie directly in it */
} td_root;

typedef struct td_roots {
    td_buffer served;       /* td_root */
    td_buffer link_targets; /* const char *: more directories that symbolic links may lead into */
    td_arena arena;
} td_roots;

/* Takes "PATH" or "NAME=PATH". Both fail with TD_BAD_SETTING. */
td_status td_roots_add(td_roots *roots, const char *argument, td_error *err);
td_status td_roots_allow_links_to(td_roots *roots, const char *directory, td_error *err);
void td_roots_free(td_roots *roots);

/* Whether the user named this file of the root's directory by itself. */
bool td_root_names(const td_root *root, const char *file);
