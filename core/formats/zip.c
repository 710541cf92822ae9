/* A zip is read from its end. Field layouts are those of PKWARE's APPNOTE.
 *
 *   | local header | data | ... | central directory | zip64 end | zip64 locator | end | comment |
 *
 * The end record, or the zip64 one if there is one, points to the directory. Each entry of that
 * points to a local header. */
#include "core/formats/zip.h"

#include <stdlib.h>
#include <unistd.h>
#include <zlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "kernels/dtype.h"
#include "kernels/number.h"

enum {
    LOCAL_SIGNATURE = 0x04034B50,
    CENTRAL_SIGNATURE = 0x02014B50,
    END_SIGNATURE = 0x06054B50,
    END64_SIGNATURE = 0x06064B50,
    LOCATOR_SIGNATURE = 0x07064B50,
};
enum { LOCAL_BYTES = 30, CENTRAL_BYTES = 46, END_BYTES = 22, END64_BYTES = 56, LOCATOR_BYTES = 20 };
enum { MAX_COMMENT_BYTES = 65535, MIN_MODEL_BYTES = 72, ZIP64_FIELD = 1, ENCRYPTED = 1 };

/* Deflate's best: two bits for a match of 258 bytes. */
enum { MAX_DEFLATE_RATIO = 1032 };

bool td_is_zip(td_text head)
{
    return head.length && memcmp(head.data, "PK\3\4", td_min(head.length, 4)) == 0;
}

static td_status fail_directory(td_error *err)
{
    return td_fail(err, TD_INVALID_MODEL,
                   "the file is truncated or corrupt: its zip directory does not fit its contents; "
                   "download it again");
}

/* Looks for the end record among the file's last `reach` bytes. */
static bool find_end(uint64_t *end, td_cursor *in, uint64_t reach)
{
    size_t length = td_min(reach, td_cursor_size(in));
    uint64_t start = td_cursor_size(in) - length;
    td_seek(in, start);
    const char *tail = td_take_bytes(in, length);
    for (size_t past = length; tail && past >= END_BYTES; past--)
        if (td_load_u32(tail + past - END_BYTES) == END_SIGNATURE) {
            *end = start + past - END_BYTES;
            return true;
        }
    return false;
}

static td_status find_directory(uint64_t *offset, uint64_t *bytes, td_cursor *in, td_error *err)
{
    uint64_t end;
    if (!find_end(&end, in, END_BYTES) && !find_end(&end, in, END_BYTES + MAX_COMMENT_BYTES)) {
        TD_TRY(td_cursor_check(in, err));
        return td_fail(err, TD_INVALID_MODEL,
                       "the file is truncated: its %" PRIu64 " bytes end before the zip directory; "
                       "wait for the download to finish, or download it again",
                       td_cursor_size(in));
    }
    td_seek(in, end + 12);
    *bytes = td_take_u32(in);
    *offset = td_take_u32(in);
    uint16_t comment_length = td_take_u16(in);
    td_skip(in, td_min(comment_length, td_remaining(in)));
    /* Zero padding or a short checksum may follow the archive. Anything else is another file. */
    if (td_remaining(in) >= MIN_MODEL_BYTES && td_take_u32(in) != 0)
        return td_fail_concatenated(err);

    /* If two archives were concatenated, the second's offsets count from its own start, and may
     * happen to lead to the first's directory. So the directory must reach to the end record. */
    td_seek(in, end - td_min(end, LOCATOR_BYTES));
    if (td_take_u32(in) == LOCATOR_SIGNATURE) {
        end -= td_min(end, LOCATOR_BYTES + END64_BYTES);
        td_seek(in, end);
        const char *record = td_take_bytes(in, END64_BYTES);
        if (!record || td_load_u32(record) != END64_SIGNATURE)
            return fail_directory(err);
        *bytes = td_load_u64(record + 40);
        *offset = td_load_u64(record + 48);
    }
    TD_TRY(td_cursor_check(in, err));
    if (*offset > end || *bytes > end - *offset)
        return fail_directory(err);
    if (*offset + *bytes < end) {
        td_seek(in, end - *bytes);
        if (!*bytes || td_take_u32(in) == CENTRAL_SIGNATURE)
            return td_fail_concatenated(err);
    }
    if (*bytes > TD_MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes of zip directory", TD_MAX_HEADER_BYTES);
    return TD_OK;
}

/* The zip64 field holds, in this order, those numbers that did not fit in 32 bits. */
static void read_zip64_field(td_zip_member *member, const char *extra, size_t length)
{
    uint64_t *numbers[] = {&member->bytes, &member->packed_bytes, &member->header_offset};
    for (size_t at = 0, end; at + 4 <= length; at = end) {
        end = td_min(at + 4 + td_load_u16(extra + at + 2), length);
        if (td_load_u16(extra + at) != ZIP64_FIELD)
            continue;
        at += 4;
        for (size_t i = 0; i < TD_COUNT(numbers) && at + 8 <= end; i++)
            if (*numbers[i] == UINT32_MAX) {
                *numbers[i] = td_load_u64(extra + at);
                at += 8;
            }
    }
}

static td_status read_entry(td_zip_member *member, td_arena *arena, td_cursor *in, td_error *err)
{
    const char *entry = td_take_bytes(in, CENTRAL_BYTES);
    if (!entry || td_load_u32(entry) != CENTRAL_SIGNATURE)
        return fail_directory(err);
    *member = (td_zip_member){.flags = td_load_u16(entry + 8),
                              .method = td_load_u16(entry + 10),
                              .crc = td_load_u32(entry + 16),
                              .packed_bytes = td_load_u32(entry + 20),
                              .bytes = td_load_u32(entry + 24),
                              .name.length = td_load_u16(entry + 28),
                              .header_offset = td_load_u32(entry + 42)};
    size_t extra_length = td_load_u16(entry + 30), comment_length = td_load_u16(entry + 32);
    const char *name = td_take_bytes(in, member->name.length + extra_length + comment_length);
    if (!name)
        return fail_directory(err);
    read_zip64_field(member, name + member->name.length, extra_length);

    char *kept = td_arena_text(arena, name, member->name.length);
    for (char *c = kept; c && (c = strchr(c, '\\'));) /* from archivers on Windows */
        *c = '/';
    member->name.data = kept;
    return td_arena_check(arena, err);
}

static bool is_clutter(const char *name)
{
    const char *base = td_base_name(name);
    return !base[0] || td_starts_with(base, "._") || strcmp(base, ".DS_Store") == 0;
}

td_status td_zip_read(td_zip *zip, td_cursor *in, td_error *err)
{
    uint64_t offset = 0, bytes = 0;
    TD_TRY(find_directory(&offset, &bytes, in, err));
    /* Members may not overlap, or a small file could inflate to any size. */
    uint64_t room = offset;
    for (td_seek(in, offset); td_tell(in) < offset + bytes;) {
        td_zip_member member = {0};
        TD_TRY(read_entry(&member, &zip->arena, in, err));
        if (member.packed_bytes > room || member.header_offset > offset)
            return fail_directory(err);
        room -= member.packed_bytes;
        if (!is_clutter(member.name.data))
            td_buffer_append(&zip->members, &member, sizeof member);
    }
    TD_TRY(td_buffer_check(&zip->members, err));
    return td_zip_sort(zip, err);
}

void td_zip_free(td_zip *zip)
{
    td_buffer_free(&zip->members);
    td_arena_free(&zip->arena);
}

static int member_order(const void *a, const void *b)
{
    return td_text_compare(((const td_zip_member *)a)->name, ((const td_zip_member *)b)->name);
}

td_status td_zip_sort(td_zip *zip, td_error *err)
{
    td_buffer_sort(&zip->members, sizeof(td_zip_member), member_order);
    const td_zip_member *members = TD_ITEMS(&zip->members, td_zip_member);
    for (size_t i = 1; i < TD_ITEM_COUNT(&zip->members, td_zip_member); i++)
        if (member_order(&members[i - 1], &members[i]) == 0)
            return td_fail(err, TD_INVALID_MODEL,
                           "it holds '%.*s' twice (a duplicate name), and nothing says which "
                           "counts; save it again",
                           TD_SHOW(members[i].name));
    return TD_OK;
}

td_zip_member *td_zip_find(const td_zip *zip, td_text name)
{
    td_zip_member key = {.name = name};
    size_t count = TD_ITEM_COUNT(&zip->members, td_zip_member);
    return count ? bsearch(&key, zip->members.data, count, sizeof key, member_order) : NULL;
}

static td_status check_packing(const td_zip_member *member, td_error *err)
{
    if (member->flags & ENCRYPTED)
        return td_fail(err, TD_INVALID_MODEL,
                       "member '%.*s' is encrypted; zip the archive again without a password",
                       TD_SHOW(member->name));
    if (member->method != TD_ZIP_STORED && member->method != TD_ZIP_DEFLATED)
        return td_fail(err, TD_INVALID_MODEL,
                       "member '%.*s' is compressed by zip method %u, and only deflate is read; "
                       "zip the archive again with `zip -0`",
                       TD_SHOW(member->name), member->method);
    if (member->method == TD_ZIP_STORED ? member->bytes != member->packed_bytes
                                        : member->bytes / MAX_DEFLATE_RATIO > member->packed_bytes)
        return td_fail(err, TD_INVALID_MODEL,
                       "member '%.*s' claims %" PRIu64 " bytes, which its %" PRIu64
                       " packed bytes cannot hold" TD_CORRUPT,
                       TD_SHOW(member->name), member->bytes, member->packed_bytes);
    if (member->method == TD_ZIP_DEFLATED && member->bytes > TD_MAX_STAGED_BYTES)
        return td_fail_limit(err, "bytes in a zip member once inflated", TD_MAX_STAGED_BYTES);
    return TD_OK;
}

td_status td_zip_locate(td_zip_member *member, td_cursor *in, td_error *err)
{
    if (member->offset)
        return TD_OK;
    TD_TRY(check_packing(member, err));
    char header[LOCAL_BYTES];
    td_seek(in, member->header_offset);
    td_take_into(in, header, sizeof header);
    td_skip(in, (uint64_t)td_load_u16(header + 26) + td_load_u16(header + 28));
    TD_TRY(td_cursor_check(in, err));
    if (td_load_u32(header) != LOCAL_SIGNATURE || td_load_u16(header + 26) != member->name.length ||
        member->packed_bytes > td_remaining(in))
        return td_fail(err, TD_INVALID_MODEL,
                       "member '%.*s' is not where the zip directory says; wait for the download "
                       "to finish, or download it again",
                       TD_SHOW(member->name));
    member->offset = td_tell(in);
    return TD_OK;
}

/* ---- The contents of members ---- */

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
    uint64_t remaining;          /* inflated bytes still to come */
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
    f->remaining = bytes;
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
        if (f->z.avail_out || step > f->remaining)
            return td_fail(err, TD_INVALID_MODEL,
                           "its deflated data is shorter than the zip directory says" DAMAGED);
        f->crc = crc32(f->crc, to, step);
        f->remaining -= step;
        done += step;
    }
    return TD_OK;
}

/* The CRC covers the whole member, of which a tensor may be only a part. */
static td_status finish(inflater *f, td_error *err)
{
    TD_TRY(inflate_exactly(f, NULL, f->remaining, err));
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
    if (status == TD_OK && !f->remaining)
        status = finish(f, err);
    td_zip_stream_close(f);
    return status;
}

bool td_zip_crc_matches(const td_zip_member *member, const void *contents)
{
    return crc32_z(0, contents, member->bytes) == member->crc;
}

static td_status verify_member(td_zip_member *member, td_cursor *in, const td_cancel *cancel,
                               td_error *err)
{
    if (member->method != TD_ZIP_STORED || !member->crc) /* PyTorch can be told to write 0 */
        return TD_OK;
    TD_TRY(td_zip_locate(member, in, err));
    td_seek(in, member->offset);
    uint8_t chunk[INPUT_BYTES];
    uLong crc = 0;
    for (uint64_t left = member->bytes, step; left; left -= step) {
        step = td_min(left, sizeof chunk);
        TD_TRY(td_check_cancelled(cancel, err));
        td_take_into(in, chunk, step);
        TD_TRY(td_cursor_check(in, err));
        crc = crc32_z(crc, chunk, step);
    }
    if (crc != member->crc)
        return td_fail(err, TD_INVALID_MODEL, "member '%.*s' fails its CRC check" DAMAGED,
                       TD_SHOW(member->name));
    return TD_OK;
}

td_status td_zip_verify(td_extent start, uint64_t length, const td_cancel *cancel, td_error *err)
{
    int fd;
    TD_TRY(td_file_open(&fd, start.file, err));
    td_cursor in;
    td_cursor_init_record(&in, &(td_file){0}, start, length, fd);
    td_zip zip = {0};
    td_status status = td_is_zip(td_cursor_peek(&in, 4)) ? td_zip_read(&zip, &in, err) : TD_OK;
    for (size_t i = 0; status == TD_OK && i < TD_ITEM_COUNT(&zip.members, td_zip_member); i++)
        status = verify_member(&TD_ITEMS(&zip.members, td_zip_member)[i], &in, cancel, err);
    td_zip_free(&zip);
    td_cursor_free(&in);
    close(fd);
    return status;
}

/* The bytes from the tensor's first element to the end of its last; UINT64_MAX on overflow. */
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
