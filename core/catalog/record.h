/* Records directories in the snapshot, and names those that are repos. */
#pragma once

#include "core/catalog/scan.h"

/* Called once the place's subdirectories are done. `contents` has the models and side files. */
td_status td_scan_record(td_scan *scan, td_place *place, const td_directory *contents,
                         td_error *err);
/* `name` is whole: it has the place's prefix already. */
td_status td_scan_name_repo(td_scan *scan, const td_place *place, const td_directory *directory,
                            const char *name, td_error *err);
