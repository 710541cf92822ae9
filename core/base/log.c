#include "core/base/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "core/base/text.h"

void td_log(const char *format, ...)
{
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    td_buffer line = {0};
    td_append_printable(&line, td_text_trim(td_text_of(message)));
    fprintf(stderr, "tensord: %s\n", line.failed ? "out of memory" : td_buffer_text(&line));
    td_buffer_free(&line);
}
