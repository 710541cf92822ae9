/* From a file to its table. */
#pragma once

#include "core/formats/table.h"

/* Reads the file with this importer or, given NULL, with the one that its content calls for. What
 * is wrong with the file goes into the table; only a shortage of memory or descriptors fails. */
td_status td_table_read(td_table **table, const td_file *file, const td_importer *importer,
                        td_error *err);
