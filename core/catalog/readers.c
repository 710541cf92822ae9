#include "core/catalog/readers.h"

#include "core/base/util.h"
#include "core/formats/import.h"

struct td_reading {
    const td_file *file;
    pthread_mutex_t lock; /* held while the file is read */
    bool done;
    td_table *table;
};

static size_t count(const td_readers *readers)
{
    return TD_ITEM_COUNT(&readers->readings, td_reading *);
}

td_status td_readers_add(td_reading **reading, td_readers *readers, const td_file *file,
                         td_error *err)
{
    *reading = td_arena_alloc(&readers->arena, sizeof **reading);
    if (!*reading)
        return td_fail_memory(err);
    **reading = (td_reading){.file = file, .lock = PTHREAD_MUTEX_INITIALIZER};
    td_buffer_append(&readers->readings, reading, sizeof(td_reading *));
    return td_buffer_check(&readers->readings, err);
}

static void finish(td_reading *reading)
{
    td_error unused;
    pthread_mutex_lock(&reading->lock);
    if (!reading->done)
        td_table_read(&reading->table, reading->file, NULL, &unused);
    reading->done = true;
    pthread_mutex_unlock(&reading->lock);
}

static void *read_all(void *argument)
{
    td_readers *readers = argument;
    for (size_t at; (at = readers->next++) < count(readers);)
        finish(TD_ITEMS(&readers->readings, td_reading *)[at]);
    return NULL;
}

void td_readers_start(td_readers *readers)
{
    while (readers->started < td_min(count(readers), TD_READER_THREADS) &&
           pthread_create(&readers->threads[readers->started], NULL, read_all, readers) == 0)
        readers->started++;
}

td_table *td_reading_table(td_reading *reading)
{
    finish(reading);
    return reading->table;
}

void td_readers_free(td_readers *readers)
{
    readers->next = count(readers);
    while (readers->started)
        pthread_join(readers->threads[--readers->started], NULL);
    for (size_t i = 0; i < count(readers); i++)
        td_table_unref(TD_ITEMS(&readers->readings, td_reading *)[i]->table);
    td_buffer_free(&readers->readings);
    td_arena_free(&readers->arena);
}
