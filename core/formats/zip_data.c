/* What zip members hold: tensors in place, or inflated on demand. */
#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/zip.h"
#include "kernels/dtype.h"

/* Reads start small and double, so that a look at a member's header reads little of it. */
enum { FIRST_READ = 512, INPUT_BYTES = 64 * 1024, DISCARD_BYTES = 32 * 1024, MAX_STEP = 1 << 30 };

#define DAMAGED "; the file is damaged, so download it again"

/* The detail of a staged tensor. */
typedef struct placement {
    uint64_t member_bytes, skip;
    uint64_t crc;
} placement;

typedef struct inflater {
    z_stream z;
    td_cursor *in;
    uint64_t unread, read_bytes; /* packed: what is left in the file, and the last read's size */
    uint64_t owed;               /* inflated bytes still to come */
    uLong crc, stated_crc;
    bool ended;
    uint8_t input[INPUT_BYTES], discarded[DISCARD_BYTES];
} inflater;

static inflater *inflater_new(td_cursor *in, uint64_t packed_bytes, uint64_t bytes, uLong crc)
{
    inflater *f = malloc(sizeof *f);
    if (!f)
        return NULL;
    memset(f, 0, offsetof(inflater, input));
    f->in = in;
    f->unread = packed_bytes;
    f->owed = bytes;
    f->stated_crc = crc;
    if (inflateInit2(&f->z, -MAX_WBITS) == Z_OK)
        return f;
    free(f);
    return NULL;
}

void td_zip_stream_close(void *stream)
{
    inflateEnd(&((inflater *)stream)->z);
    free(stream);
}

/* Inflates until the output is full or the data ends. */
static td_status fill(inflater *f, uint8_t *dst, uInt length, td_error *err)
{
    f->z.next_out = dst;
    f->z.avail_out = length;
    while (f->z.avail_out && !f->ended) {
        if (!f->z.avail_in && f->unread) {
            f->read_bytes = td_min(td_max(2 * f->read_bytes, FIRST_READ), INPUT_BYTES);
            f->z.next_in = f->input;
            f->z.avail_in = (uInt)td_min(f->read_bytes, f->unread);
            f->unread -= f->z.avail_in;
            td_take_into(f->in, f->input, f->z.avail_in);
            TD_TRY(td_cursor_check(f->in, err));
        }
        int result = inflate(&f->z, Z_NO_FLUSH);
        if (result == Z_MEM_ERROR)
            return td_fail_memory(err);
        if (result != Z_OK && result != Z_STREAM_END)
            return td_fail(err, TD_INVALID_MODEL, "its deflated data is invalid (%s)" DAMAGED,
                           f->z.msg ? f->z.msg : "it is cut short");
        f->ended = result == Z_STREAM_END;
    }
    return TD_OK;
}

/* Discards the bytes when dst is NULL. */
static td_status inflate_exactly(inflater *f, uint8_t *dst, uint64_t length, td_error *err)
{
    for (uint64_t done = 0; done < length;) {
        uint8_t *to = dst ? dst + done : f->discarded;
        uInt step = (uInt)td_min(length - done, dst ? MAX_STEP : DISCARD_BYTES);
        TD_TRY(fill(f, to, step, err));
        if (f->z.avail_out || step > f->owed)
            return td_fail(err, TD_INVALID_MODEL,
                           "its deflated data is shorter than the zip directory says" DAMAGED);
        f->crc = crc32(f->crc, to, step);
        f->owed -= step;
        done += step;
    }
    return TD_OK;
}

/* The CRC covers the whole member, of which a tensor may be only a part. */
static td_status finish(inflater *f, td_error *err)
{
    TD_TRY(inflate_exactly(f, NULL, f->owed, err));
    TD_TRY(fill(f, f->discarded, 1, err));
    if (!f->z.avail_out)
        return td_fail(err, TD_INVALID_MODEL,
                       "its deflated data is longer than the zip directory says" DAMAGED);
    if (f->crc != f->stated_crc)
        return td_fail(err, TD_INVALID_MODEL, "its deflated data fails the CRC check" DAMAGED);
    return TD_OK;
}

td_status td_zip_stream_open(void **stream, td_cursor *in, const td_tensor_spec *tensor,
                             td_error *err)
{
    const placement *where = tensor->detail;
    inflater *f = *stream = inflater_new(in, tensor->bytes, where->member_bytes, where->crc);
    if (!f)
        return td_fail_memory(err);
    td_status status = inflate_exactly(f, NULL, where->skip, err);
    if (status != TD_OK)
        td_zip_stream_close(f);
    return status;
}

td_status td_zip_stream_read(void *stream, void *dst, size_t length, td_error *err)
{
    return length ? inflate_exactly(stream, dst, length, err) : finish(stream, err);
}

td_status td_zip_extract(void *dst, const td_zip_member *member, size_t length, td_cursor *in,
                         td_error *err)
{
    td_seek(in, member->offset);
    if (member->method == TD_ZIP_STORED) {
        td_take_into(in, dst, length);
        return td_cursor_check(in, err);
    }
    inflater *f = inflater_new(in, member->packed_bytes, member->bytes, member->crc);
    if (!f)
        return td_fail_memory(err);
    td_status status = inflate_exactly(f, dst, length, err);
    if (status == TD_OK && !f->owed)
        status = finish(f, err);
    td_zip_stream_close(f);
    return status;
}

bool td_zip_crc_matches(const td_zip_member *member, const void *contents)
{
    return crc32_z(0, contents, member->bytes) == member->crc;
}

static td_status verify_member(td_zip_member *member, td_cursor *in, td_error *err)
{
    if (member->method != TD_ZIP_STORED || !member->crc) /* PyTorch can be told to write 0 */
        return TD_OK;
    TD_TRY(td_zip_locate(member, in, err));
    td_seek(in, member->offset);
    uint8_t chunk[INPUT_BYTES];
    uLong crc = 0;
    for (uint64_t left = member->bytes, step; left; left -= step) {
        step = td_min(left, sizeof chunk);
        td_take_into(in, chunk, step);
        TD_TRY(td_cursor_check(in, err));
        crc = crc32_z(crc, chunk, step);
    }
    if (crc != member->crc)
        return td_fail(err, TD_INVALID_MODEL, "member '%.*s' fails its CRC check" DAMAGED,
                       TD_SHOW(member->name));
    return TD_OK;
}

td_status td_zip_verify(const td_file *file, td_error *err)
{
    int fd;
    TD_TRY(td_file_open(&fd, file, err));
    td_cursor in;
    td_cursor_init(&in, file, fd);
    td_zip zip = {0};
    td_status status = td_is_zip(td_cursor_peek(&in, 4)) ? td_zip_read(&zip, &in, err) : TD_OK;
    for (size_t i = 0; status == TD_OK && i < TD_ITEM_COUNT(&zip.members, td_zip_member); i++)
        status = verify_member(&TD_ITEMS(&zip.members, td_zip_member)[i], &in, err);
    td_zip_free(&zip);
    td_cursor_free(&in);
    close(fd);
    return status;
}

/* How many bytes lie between the tensor's first element and the end of its last; or UINT64_MAX. */
static uint64_t reach_of(const td_tensor_spec *spec, const td_dtype_info *type)
{
    uint64_t reach = 1, step;
    bool fits = true;
    for (size_t axis = 0; axis < spec->rank; axis++) {
        if (!spec->shape[axis])
            return 0;
        fits = fits && td_mul_size(&step, spec->shape[axis] - 1, spec->strides[axis]) &&
               td_add_size(&reach, reach, step);
    }
    return fits && td_mul_size(&reach, td_ceil_div(reach, type->block_elements), type->block_bytes)
               ? reach
               : UINT64_MAX;
}

td_status td_zip_add_tensor(td_builder *table, td_tensor_spec spec, const td_zip_member *member,
                            uint64_t skip, td_error *err)
{
    td_dtype dtype = td_dtype_by_name(spec.dtype);
    skip = td_min(skip, member->bytes);
    uint64_t reach =
        dtype == TD_DTYPE_UNKNOWN ? member->bytes - skip : reach_of(&spec, &td_dtypes[dtype]);
    if (reach > member->bytes - skip)
        return td_fail(err, TD_INVALID_MODEL,
                       "tensor '%.*s' runs past the %" PRIu64
                       " bytes that are stored for it" TD_CORRUPT,
                       TD_SHOW(((td_text){spec.name, spec.name_length})), member->bytes);
    placement where = {member->bytes, skip, member->crc};
    if (member->method == TD_ZIP_STORED) {
        spec.offset = member->offset + skip;
        spec.bytes = reach;
    } else {
        spec.flags |= TD_TENSOR_STAGED;
        spec.offset = member->offset;
        spec.bytes = member->packed_bytes;
        spec.detail = &where;
        spec.detail_size = sizeof where;
    }
    return td_builder_add(table, &spec, err);
}
