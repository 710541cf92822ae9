/* From a file to its table. */
#pragma once

#include "core/formats/table.h"

/* Reads the file with this importer or, given NULL, with the one that recognises it. An error in
 * the file is stored in the table. The call itself fails only when memory or descriptors run out.
 */
td_status td_table_read(td_table **table, const td_file *file, const td_importer *importer,
                        td_error *err);
/* Reads a run of an open file as if it were a file of its own. Any error fails the call. The table
 * must be released even then. */
td_status td_table_read_record(td_table **table, td_extent start, uint64_t length, int fd,
                               const td_importer *importer, td_error *err);
