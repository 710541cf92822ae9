#include "core/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/base/text.h"

/* JOURNAL_STREAM may be inherited from a parent, so check that it names our standard error. */
static bool is_journal(void)
{
    const char *journal = getenv("JOURNAL_STREAM");
    struct stat info;
    if (!journal || fstat(STDERR_FILENO, &info) != 0)
        return false;
    char own[48];
    snprintf(own, sizeof own, "%ju:%ju", (uintmax_t)info.st_dev, (uintmax_t)info.st_ino);
    return strcmp(own, journal) == 0;
}

void td_log_at(int priority, const char *format, ...)
{
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    td_buffer line = {0};
    td_append_printable(&line, td_text_trim(td_text_of(message)));
    const char *text = line.failed ? "out of memory" : td_buffer_text(&line);
    if (is_journal())
        fprintf(stderr, "<%d>%s\n", priority, text);
    else
        fprintf(stderr, "tensord: %s\n", text);
    td_buffer_free(&line);
}
