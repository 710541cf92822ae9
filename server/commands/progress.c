#include "server/commands/progress.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "core/base/clock.h"
#include "core/base/log.h"
#include "core/base/util.h"

enum { REDRAW_MS = 100 };

static pthread_mutex_t terminal = PTHREAD_MUTEX_INITIALIZER;

td_progress td_progress_begin(uint64_t total_bytes)
{
    uint64_t now = td_now_ms();
    return (td_progress){total_bytes, now, now, .enabled = isatty(STDERR_FILENO) && total_bytes};
}

void td_progress_update(td_progress *progress, uint64_t done_bytes)
{
    static const char bar[] = "##############################";
    const int width = sizeof bar - 1;
    uint64_t now = td_now_ms();
    if (!progress->enabled || now - progress->drawn_ms < REDRAW_MS)
        return;
    double done = (double)td_min(done_bytes, progress->total), total = (double)progress->total;
    double seconds = (double)(now - progress->began_ms) / 1000;
    fprintf(stderr, "\r[%-*.*s] %3.0f%%  %.2f of %.2f GB  %.0f MB/s\033[K", width,
            (int)(done / total * width), bar, 100 * done / total, done / 1e9, total / 1e9,
            done / 1e6 / seconds);
    progress->drawn_ms = now;
    progress->visible = true;
}

void td_progress_add(void *progress, uint64_t bytes)
{
    td_progress *p = progress;
    pthread_mutex_lock(&terminal);
    td_progress_update(p, p->added += bytes);
    pthread_mutex_unlock(&terminal);
}

void td_progress_log(td_progress *progress, const char *format, ...)
{
    char line[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    pthread_mutex_lock(&terminal);
    td_progress_clear(progress);
    td_log("%s", line);
    pthread_mutex_unlock(&terminal);
}

void td_progress_clear(td_progress *progress)
{
    if (progress->visible)
        fputs("\r\033[K", stderr);
    progress->visible = false;
}
