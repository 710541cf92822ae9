#include "server/http/access_log.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <netdb.h>
#include <poll.h>
#include <time.h>
#include <unistd.h>

#include "core/base/log.h"
#include "core/base/secrets.h"
#include "core/base/util.h"
#include "core/json/json.h"
#include "server/http/tokens.h"

enum { MAX_WAIT_MS = 200, MAX_UNKNOWN_VALUE = 5 /* enough for "false" */ };

static bool is_file(const td_access_log *log)
{
    return log->path && strcmp(log->path, "-") != 0;
}

static td_status open_file(int *fd, const char *path, td_error *err)
{
    /* Without O_NONBLOCK, a pipe that has no reader would hang the open. */
    *fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0640);
    return *fd < 0 ? td_fail_errno(err, errno, "cannot write to '%s'", path) : TD_OK;
}

td_status td_access_log_open(td_access_log *log, const char *path, bool is_json, td_error *err)
{
    *log = (td_access_log){
        .path = path, .is_json = is_json, .fd = STDOUT_FILENO, .lock = PTHREAD_MUTEX_INITIALIZER};
    return is_file(log) ? open_file(&log->fd, path, err) : TD_OK;
}

td_status td_access_log_reopen(td_access_log *log, td_error *err)
{
    int fd;
    if (!is_file(log))
        return TD_OK;
    TD_TRY(open_file(&fd, log->path, err));
    dup3(fd, log->fd, O_CLOEXEC);
    close(fd);
    return TD_OK;
}

void td_access_log_close(td_access_log *log)
{
    if (is_file(log) && log->fd >= 0)
        close(log->fd);
}

static bool may_show(td_text name, td_text value, const char *const *known)
{
    for (; known && *known; known++)
        if (td_text_is(name, *known))
            return true;
    return value.length <= MAX_UNKNOWN_VALUE && td_secrecy_of(name) == TD_NOT_SECRET;
}

/* No route accepts a credential in its URL, but a client may send one under any name. */
static void append_url(td_buffer *out, const char *url, const char *const *known)
{
    size_t path_length = strcspn(url, "?#");
    td_append_redacted(out, (td_text){url, path_length});
    for (const char *at = url + path_length; *at;) {
        td_text name, value = {at + 1, strcspn(at + 1, "?#&;")};
        td_buffer_append(out, at, 1);
        at = value.data + value.length;
        const char *sign = memchr(value.data, '=', value.length);
        bool is_padding = /* of base64 */
            sign && at - sign <= 2 && at[-1] == '=' && value.length >= TD_MIN_TOKEN_LENGTH;
        if (sign && !is_padding && td_text_next(&name, &value, '='))
            td_buffer_append(out, name.data, name.length + 1);
        else
            name = td_text_of("");
        if (may_show(name, value, known))
            td_append_redacted(out, value);
        else
            td_buffer_puts(out, "...");
    }
}

/* As nginx escapes it, so that the usual parsers read it. */
static void append_escaped(td_buffer *line, const char *text)
{
    for (const unsigned char *c = (const unsigned char *)(text && *text ? text : "-"); *c; c++)
        if (*c < ' ' || *c > '~' || *c == '"' || *c == '\\')
            td_buffer_printf(line, "\\x%02X", *c);
        else
            td_buffer_append(line, c, 1);
}

static void format_plain(td_buffer *line, const td_request_record *o, const char *peer,
                         const struct tm *now)
{
    char time[32];
    strftime(time, sizeof time, "%d/%b/%Y:%H:%M:%S +0000", now);
    td_buffer_printf(line, "%s - %s [%s] \"", peer, o->token_name ? o->token_name : "-", time);
    append_escaped(line, o->method);
    td_buffer_puts(line, " ");
    append_escaped(line, o->target);
    td_buffer_puts(line, " ");
    append_escaped(line, o->version);
    td_buffer_printf(line, "\" %u %" PRIu64 " \"", o->status, o->bytes);
    append_escaped(line, o->referer);
    td_buffer_puts(line, "\" \"");
    append_escaped(line, o->agent);
    td_buffer_printf(line, "\" %.3f %s", (double)o->last_byte_us / 1e6,
                     o->error_code ? o->error_code
                     : o->is_whole ? "-"
                                   : "cut_short");
}

static int append_dump(const char *text, size_t length, void *line)
{
    td_buffer_append(line, text, length);
    return 0;
}

static void format_json(td_buffer *line, const td_request_record *o, const char *peer,
                        const struct tm *now)
{
    char time[32];
    strftime(time, sizeof time, "%Y-%m-%dT%H:%M:%SZ", now);
    // clang-format off
    json_t *entry = json_pack("{ss ss ss? so so si sI sb sf ss? so so}",
        "time", time,
        "client", peer,
        "token", o->token_name,
        "method", td_json_string(o->method),
        "target", td_json_string(o->target),
        "status", (int)o->status,
        "bytes", (json_int_t)o->bytes,
        "whole", o->is_whole,
        "seconds", (double)o->last_byte_us / 1e6,
        "error", o->error_code,
        "referer", td_json_string(o->referer),
        "agent", td_json_string(o->agent));
    // clang-format on
    /* ASCII, because some readers of logs break lines at U+0085 and U+2028. */
    line->failed |= json_dump_callback(entry, append_dump, line,
                                       JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(9));
    json_decref(entry);
}

/* If the log's reader has stopped, we wait for it once. After that, lines are dropped so that
 * requests do not block. */
static size_t write_some(const td_access_log *log, const char *text, size_t length)
{
    size_t done = 0;
    struct pollfd out = {.fd = log->fd, .events = POLLOUT};
    for (ssize_t written; done < length; done += (size_t)written)
        if (poll(&out, 1, log->failing ? 0 : MAX_WAIT_MS) <= 0 ||
            (written = write(log->fd, text + done, td_min(length - done, PIPE_BUF))) <= 0)
            break;
    return done;
}

static void write_line(td_access_log *log, const td_buffer *line)
{
    pthread_mutex_lock(&log->lock);
    size_t done = 0;
    if (!line->failed && (!log->in_mid_line || write_some(log, "\n", 1))) {
        done = write_some(log, line->data, line->length);
        log->in_mid_line = done && done < line->length;
    }
    bool failed = line->failed || done < line->length, is_news = failed && !log->failing;
    log->failing = failed;
    pthread_mutex_unlock(&log->lock);
    /* If both go into one pipe that is full, the warning would block too. */
    if (is_news && poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, 0) > 0)
        td_log_warning("lines of the access log are being lost; its disk is full or its reader "
                       "has stopped");
}

void td_access_log_write(td_access_log *log, const td_request_record *record)
{
    char peer[64] = "-";
    socklen_t size = record->peer->sa_family == AF_INET ? sizeof(struct sockaddr_in)
                                                        : sizeof(struct sockaddr_in6);
    getnameinfo(record->peer, size, peer, sizeof peer, NULL, 0, NI_NUMERICHOST);
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);

    td_buffer target = {0}, referer = {0}, line = {0};
    append_url(&target, record->target, record->params);
    append_url(&referer, record->referer ? record->referer : "", NULL);
    td_request_record shown = *record;
    shown.target = target.data;
    shown.referer = record->referer ? referer.data : NULL;
    (log->is_json ? format_json : format_plain)(&line, &shown, peer, &now);
    td_buffer_puts(&line, "\n");

    write_line(log, &line);
    td_buffer_free(&target);
    td_buffer_free(&referer);
    td_buffer_free(&line);
}
