/* Reads many files' tables on a few threads, so that a cold disk or a network file system has
 * several requests to work on. Zeroed means empty. */
#pragma once

#include <pthread.h>

#include "core/formats/table.h"

enum { TD_READER_THREADS = 8 };

typedef struct td_reading td_reading;

typedef struct td_readers {
    td_buffer readings; /* td_reading *, in the order in which they will be wanted */
    td_arena arena;
    atomic_size_t next;
    pthread_t threads[TD_READER_THREADS];
    size_t started;
} td_readers;

/* Before td_readers_start. The file is borrowed until td_readers_free. */
td_status td_readers_add(td_reading **reading, td_readers *readers, const td_file *file,
                         td_error *err);
/* Cannot fail: if no thread starts, td_reading_table reads each file itself. */
void td_readers_start(td_readers *readers);
/* Drops the readings that have not begun, and waits for the others. */
void td_readers_free(td_readers *readers);

/* Waits for the table, which is borrowed from the readers. NULL if memory ran out. */
td_table *td_reading_table(td_reading *reading);
