#include "server/daemon/systemd.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <systemd/sd-daemon.h>

#include "core/base/clock.h"
#include "core/base/text.h"

enum { GRACE_SECONDS = 10 };

td_status td_systemd_socket(int *fd, td_error *err)
{
    int count = sd_listen_fds(0);
    *fd = count > 0 ? SD_LISTEN_FDS_START : -1;
    if (count > 1 || (count == 1 && sd_is_socket_inet(*fd, AF_UNSPEC, SOCK_STREAM, 1, 0) <= 0))
        return td_fail(err, TD_BAD_SETTING,
                       "socket activation must pass one listening TCP socket; give the socket unit "
                       "a single ListenStream= with a port, and Accept=no");
    if (count == 1)
        fcntl(*fd, F_SETFL, fcntl(*fd, F_GETFL) | O_NONBLOCK);
    return TD_OK;
}

void td_systemd_starting(void)
{
    sd_notifyf(0, "STATUS=indexing\nEXTEND_TIMEOUT_USEC=%d000000", GRACE_SECONDS);
}

void td_systemd_ready(const char *status_format, ...)
{
    char status[sizeof(td_error)];
    va_list args;
    va_start(args, status_format);
    vsnprintf(status, sizeof status, status_format, args);
    va_end(args);
    td_buffer line = {0}; /* a newline in a path would begin another assignment */
    td_append_printable(&line, td_text_of(status));
    sd_notifyf(0, "READY=1\nSTATUS=%s", td_buffer_text(&line));
    td_buffer_free(&line);
}

void td_systemd_reloading(void)
{
    sd_notifyf(0, "RELOADING=1\nMONOTONIC_USEC=%" PRIu64, td_now_us());
}

void td_systemd_stopping(uint64_t seconds)
{
    sd_notifyf(0, "STOPPING=1\nSTATUS=finishing transfers\nEXTEND_TIMEOUT_USEC=%" PRIu64 "000000",
               seconds + GRACE_SECONDS);
}

uint64_t td_systemd_watchdog_ms(void)
{
    uint64_t us;
    return sd_watchdog_enabled(0, &us) > 0 ? (us + 999) / 1000 : 0;
}

void td_systemd_alive(void)
{
    sd_notify(0, "WATCHDOG=1");
}
