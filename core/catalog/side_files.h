/* Which files of a folder, other than weights, are served. */
#pragma once

#include "core/catalog/folder.h"

/* Lists of td_dirent. An entry that is not a file has a `problem`. */
typedef struct td_side_files {
    td_buffer of_models; /* every model in the folder lists these */
    td_buffer of_repo;   /* only the repo offers these */
    td_error fault;      /* why the lists may be incomplete, unless its code is TD_OK */
} td_side_files;

/* `name` is the folder's. Free the lists even after a failure. */
td_status td_side_files_find(td_side_files *files, td_folder *folder, const char *name,
                             td_error *err);
void td_side_files_free(td_side_files *files);
