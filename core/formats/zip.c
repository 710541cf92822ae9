/* The directory of a zip archive. Field layouts are those of PKWARE's APPNOTE. */
#include "core/formats/zip.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "kernels/number.h"

enum {
    LOCAL_SIGNATURE = 0x04034B50,
    CENTRAL_SIGNATURE = 0x02014B50,
    END_SIGNATURE = 0x06054B50,
    END64_SIGNATURE = 0x06064B50,
    LOCATOR_SIGNATURE = 0x07064B50,
};
enum { LOCAL_BYTES = 30, CENTRAL_BYTES = 46, END_BYTES = 22, END64_BYTES = 56, LOCATOR_BYTES = 20 };
enum { MAX_COMMENT_BYTES = 65535, SHORTEST_MODEL = 72, ZIP64_FIELD = 1, ENCRYPTED = 1 };

/* Deflate's best: two bits for a match of 258 bytes. */
enum { BEST_DEFLATE_RATIO = 1032 };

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
    /* Padding is zeros, and a checksum is shorter than any model. */
    if (td_remaining(in) >= SHORTEST_MODEL && td_take_u32(in) != 0)
        return td_fail_concatenated(err);

    /* Offsets count from the archive's own start. Where that is not the file's, they may still
     * lead to a directory: that of an earlier archive with the same layout. */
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
static void widen(td_zip_member *member, const char *extra, size_t length)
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
    widen(member, name + member->name.length, extra_length);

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
    /* Members that shared bytes could make a small file cost any amount of inflating. */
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
                                        : member->bytes / BEST_DEFLATE_RATIO > member->packed_bytes)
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
