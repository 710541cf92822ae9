#include "core/formats/cursor.h"

#include <inttypes.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "kernels/number.h"

/* Read-ahead doubles while reading is sequential, and is reset by a jump. So a long header needs
 * few reads, and skipping over tensor data reads little of it. */
enum { MIN_READ_AHEAD = 1024, MAX_READ_AHEAD = 64 * 1024 };

void td_cursor_init(td_cursor *in, const td_file *file, int fd)
{
    *in = (td_cursor){.file = file, .fd = fd, .read_ahead = MIN_READ_AHEAD};
}

void td_cursor_init_record(td_cursor *in, td_file *record, td_extent start, uint64_t length, int fd)
{
    *record = *start.file;
    record->stamp.size = length;
    td_cursor_init(in, record, fd);
    in->base = start.offset;
}

void td_cursor_free(td_cursor *in)
{
    free(in->window);
    in->window = NULL;
    in->window_length = in->capacity = 0;
}

static bool has_room(td_cursor *in, uint64_t length)
{
    if (in->error.code != TD_OK)
        return false;
    if (length <= td_remaining(in))
        return true;
    in->error.code = td_fail(&in->error, TD_INVALID_MODEL,
                             "the file is truncated or corrupt: it has %" PRIu64 " bytes, but its "
                             "header needs %" PRIu64 " from byte %" PRIu64 " on; download it again",
                             td_cursor_size(in), length, in->position);
    return false;
}

static size_t buffered(const td_cursor *in)
{
    uint64_t into = in->position - in->window_start; /* wraps to a huge value before the window */
    return into < in->window_length ? in->window_length - (size_t)into : 0;
}

static bool read_file(td_cursor *in, void *dst, uint64_t offset, size_t length)
{
    if (td_file_read(dst, in->file, in->fd, in->base + offset, length, &in->error) != TD_OK)
        return false;
    in->bytes_read += length;
    if (in->hash)
        td_hash_bytes(in->hash, dst, length);
    return true;
}

/* Moves the window to the position and makes it hold `length` bytes, which the file has. */
static bool refill(td_cursor *in, size_t length)
{
    bool sequential = in->position - in->window_start <= in->window_length;
    in->read_ahead = sequential ? td_min(2 * in->read_ahead, MAX_READ_AHEAD) : MIN_READ_AHEAD;
    length = td_min(td_max(length, in->read_ahead), td_remaining(in));

    size_t kept = buffered(in);
    if (kept)
        memmove(in->window, in->window + in->window_length - kept, kept);
    in->window_start = in->position;
    in->window_length = kept;
    if (length > in->capacity) {
        uint8_t *window = realloc(in->window, length);
        if (!window) {
            td_fail_memory(&in->error);
            return false;
        }
        in->window = window;
        in->capacity = length;
    }
    if (!read_file(in, in->window + kept, in->position + kept, length - kept))
        return false;
    in->window_length = length;
    return true;
}

td_text td_cursor_peek(td_cursor *in, size_t wanted)
{
    wanted = td_min(wanted, td_remaining(in));
    if (!wanted || (buffered(in) < wanted && !refill(in, wanted)))
        return (td_text){"", 0};
    return (td_text){(const char *)in->window + (in->position - in->window_start), buffered(in)};
}

const void *td_take_bytes(td_cursor *in, uint64_t length)
{
    if (!has_room(in, length))
        return NULL;
    if (length > TD_MAX_FIELD_BYTES) {
        in->error.code = td_fail_limit(&in->error, "bytes in one header field", TD_MAX_FIELD_BYTES);
        return NULL;
    }
    td_text bytes = td_cursor_peek(in, length);
    if (bytes.length < length)
        return NULL;
    in->position += length;
    return bytes.data;
}

void td_take_into(td_cursor *in, void *dst, size_t length)
{
    if (!length)
        return;
    if (has_room(in, length)) {
        size_t kept = td_min(buffered(in), length);
        if (kept)
            memcpy(dst, in->window + (in->position - in->window_start), kept);
        if (read_file(in, (char *)dst + kept, in->position + kept, length - kept)) {
            in->position += length;
            return;
        }
    }
    memset(dst, 0, length);
}

static const void *read_number(td_cursor *in, size_t size)
{
    static const uint8_t zeros[8];
    if (buffered(in) >= size && in->error.code == TD_OK) {
        in->position += size;
        return in->window + (in->position - size - in->window_start);
    }
    const void *bytes = td_take_bytes(in, size);
    return bytes ? bytes : zeros;
}

uint8_t td_take_u8(td_cursor *in)
{
    return *(const uint8_t *)read_number(in, 1);
}

uint16_t td_take_u16(td_cursor *in)
{
    uint16_t value = td_load_u16(read_number(in, sizeof value));
    return in->big_endian ? __builtin_bswap16(value) : value;
}

uint32_t td_take_u32(td_cursor *in)
{
    uint32_t value = td_load_u32(read_number(in, sizeof value));
    return in->big_endian ? __builtin_bswap32(value) : value;
}

uint64_t td_take_u64(td_cursor *in)
{
    uint64_t value = td_load_u64(read_number(in, sizeof value));
    return in->big_endian ? __builtin_bswap64(value) : value;
}

void td_cursor_set_big_endian(td_cursor *in, int big_endian)
{
    in->big_endian = big_endian;
}

void td_skip(td_cursor *in, uint64_t length)
{
    if (has_room(in, length))
        in->position += length;
}

void td_seek(td_cursor *in, uint64_t offset)
{
    in->position = 0;
    td_skip(in, offset);
}

uint64_t td_tell(const td_cursor *in)
{
    return in->position;
}

uint64_t td_remaining(const td_cursor *in)
{
    return in->error.code == TD_OK ? td_cursor_size(in) - in->position : 0;
}

uint64_t td_cursor_size(const td_cursor *in)
{
    return in->file->stamp.size;
}

const char *td_cursor_name(const td_cursor *in)
{
    return td_base_name(in->file->name);
}

td_text td_cursor_stem(const td_cursor *in)
{
    const char *name = td_cursor_name(in), *dot = strrchr(name, '.');
    return (td_text){name, dot ? (size_t)(dot - name) : strlen(name)};
}

td_status td_cursor_check(const td_cursor *in, td_error *err)
{
    if (in->error.code != TD_OK)
        *err = in->error;
    return in->error.code;
}

td_status td_importer_result(td_status returned, const td_cursor *in, td_error *err)
{
    TD_TRY(td_cursor_check(in, err));
    if (returned == TD_OK)
        return TD_OK;
    if (returned != err->code || returned < TD_INVALID_MODEL || returned > TD_IO_ERROR)
        return td_fail(err, TD_INVALID_MODEL,
                       "its importer failed with status %d and gave no reason", returned);
    return returned;
}
