#include "config/small_file.h"

#include <errno.h>
#include <fcntl.h>
#include <unistd.h>

#include "core/base/text.h"

enum { MAX_TEXT_BYTES = 1024 * 1024 };

/* Returns -1 and leaves errno on failure. */
static ssize_t read_up_to(char *dst, size_t room, const char *path)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY);
    ssize_t done = 0, got = fd;
    while (fd >= 0 && (got = read(fd, dst + done, room - (size_t)done)) > 0)
        done += got;
    int errnum = errno;
    if (fd >= 0)
        close(fd);
    errno = errnum;
    return got < 0 ? -1 : done;
}

td_status td_read_small_file(td_buffer *text, const char *path, td_error *err)
{
    /* Allocated at once, since realloc would leave copies of a secret in freed memory. */
    char *room = td_buffer_extend(text, MAX_TEXT_BYTES);
    ssize_t length = room ? read_up_to(room, MAX_TEXT_BYTES, path) : -1;
    if (length < 0) {
        td_fail_errno(err, errno, "cannot read '%.400s'", path);
        td_buffer_free(text);
        return td_fail(err, TD_BAD_SETTING, "%s; check the path and its permissions", err->message);
    }
    td_buffer_truncate(text, (size_t)length);
    if (length < MAX_TEXT_BYTES && strlen(room) == text->length)
        return TD_OK;
    td_wipe_text(text);
    return td_fail(err, TD_BAD_SETTING,
                   "'%.400s' is not a short text; if it is UTF-16, save it as UTF-8", path);
}

td_status td_read_small_text(td_buffer *text, const char *path, td_error *err)
{
    TD_TRY(td_read_small_file(text, path, err));
    td_text rest = td_text_skip_bom(td_text_in(text));
    memmove(text->data, rest.data, rest.length);
    explicit_bzero(text->data + rest.length, text->length - rest.length);
    td_buffer_truncate(text, rest.length);
    return TD_OK;
}

void td_wipe_text(td_buffer *text)
{
    if (text->data)
        explicit_bzero(text->data, text->length);
    td_buffer_free(text);
}
