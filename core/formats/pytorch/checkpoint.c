/* The two containers that torch.save writes:
 *
 *   zip      DIR/data.pkl, and DIR/data/KEY for each storage
 *
 *   legacy   | magic | version | system | object | keys | u64 count | data | u64 count | data | ...
 *            |<------------- five pickles ------------->|<- one storage -->|
 */
#include "core/formats/pytorch/checkpoint.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/limits.h"
#include "core/formats/pytorch/opcodes.h"
#include "core/formats/pytorch/types.h"
#include "core/formats/registry.h"
#include "kernels/number.h"

#define SAVE_AGAIN "load it in PyTorch and save its state_dict with torch.save"

static const char pickle_name[] = "data.pkl";

/* The first pickle is one large number: in binary from protocol 2 on, after any frame's length. */
static bool is_legacy(td_text head)
{
    static const char binary[] = "\x8A\x0A\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
    static const char decimal[] = "L119547037146038801333356L";
    size_t length = td_min(head.length, sizeof decimal - 1);
    return (length && (uint8_t)head.data[0] == PROTO &&
            memmem(head.data, length, binary, sizeof binary - 1)) ||
           td_text_is((td_text){head.data, length}, decimal);
}

/* PyTorch aligns its members with an extra field of its own, which shows even in a cut-off file. */
static bool is_zipped_by_pytorch(td_text head)
{
    enum { NAME_LENGTH_AT = 26, NAME_AT = 30 };
    if (!td_is_zip(head) || head.length < NAME_AT)
        return false;
    size_t extra = NAME_AT + (size_t)td_load_u16(head.data + NAME_LENGTH_AT);
    return td_load_u16(head.data + NAME_LENGTH_AT + 2) && extra + 2 <= head.length &&
           memcmp(head.data + extra, "FB", 2) == 0;
}

bool td_checkpoint_recognises(td_text head)
{
    return is_legacy(head) || is_zipped_by_pytorch(head);
}

/* ---- Zip ---- */

/* Counts the members called `name` that lie at most one directory deep, and finds one of them. */
static size_t find_shallow(td_zip_member **found, const td_zip *zip, const char *name)
{
    size_t count = 0;
    for (size_t i = 0; i < TD_ITEM_COUNT(&zip->members, td_zip_member); i++) {
        td_zip_member *member = &TD_ITEMS(&zip->members, td_zip_member)[i];
        const char *slash = strchr(member->name.data, '/');
        if (td_text_is(member->name, name) || (slash && strcmp(slash + 1, name) == 0)) {
            *found = member;
            count++;
        }
    }
    return count;
}

/* Other archives have a data.pkl too, so the version file is required as well. */
bool td_checkpoint_recognises_zip(const td_zip *zip)
{
    td_zip_member *unused;
    return find_shallow(&unused, zip, pickle_name) &&
           (find_shallow(&unused, zip, "version") || find_shallow(&unused, zip, ".data/version"));
}

/* *member is NULL if there is none. */
static td_status find_member(td_zip_member **member, td_checkpoint *c, const char *folder,
                             td_text name, td_error *err)
{
    td_buffer_truncate(&c->scratch, 0);
    td_buffer_append(&c->scratch, c->directory.data, c->directory.length);
    td_buffer_puts(&c->scratch, folder);
    td_buffer_append(&c->scratch, name.data, td_min(name.length, TD_MAX_NAME_BYTES));
    TD_TRY(td_buffer_check(&c->scratch, err));
    *member = td_zip_find(&c->zip, td_text_in(&c->scratch));
    return *member ? td_zip_locate(*member, c->in, err) : TD_OK;
}

static td_status read_zipped_pickle(td_py *root, td_checkpoint *c, const char *name, td_error *err)
{
    td_zip_member *member;
    TD_TRY(find_member(&member, c, "", td_text_of(name), err));
    if (!member)
        return TD_OK;
    if (member->bytes > TD_MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes in a pickle", TD_MAX_HEADER_BYTES);

    /* A cursor whose window holds all of its file never reads. */
    td_file file = {.stamp.size = member->bytes};
    td_cursor in;
    td_cursor_init(&in, &file, -1);
    in.window = malloc(member->bytes + 1);
    in.window_length = member->bytes;
    td_status status = in.window ? td_zip_extract(in.window, member, member->bytes, c->in, err)
                                 : td_fail_memory(err);
    if (status == TD_OK) {
        c->fails_crc |= member->crc && !td_zip_crc_matches(member, in.window); /* 0: none */
        status = td_pickle_read(root, &c->pickles, &in, err);
    }
    td_cursor_free(&in);
    return status == TD_OK ? TD_OK : td_error_context(err, "member '%.*s'", TD_SHOW(member->name));
}

static td_status read_byte_order(td_checkpoint *c, td_error *err)
{
    td_zip_member *member;
    TD_TRY(find_member(&member, c, "", td_text_of("byteorder"), err));
    if (!member)
        return TD_OK;
    char bytes[16];
    td_text order = {bytes, td_min(member->bytes, sizeof bytes)};
    TD_TRY(td_zip_extract(bytes, member, order.length, c->in, err));
    c->big_endian = td_text_is(order, "big");
    if (!c->big_endian && !td_text_is(order, "little"))
        return td_fail(err, TD_INVALID_MODEL, "its byteorder is neither little nor big" TD_CORRUPT);
    return TD_OK;
}

static td_status read_zip(td_checkpoint *c, bool by_pytorch, td_error *err)
{
    c->is_zip = true;
    TD_TRY(td_zip_read(&c->zip, c->in, err));
    td_zip_member *pickle;
    size_t pickles = find_shallow(&pickle, &c->zip, pickle_name);
    if (pickles > 1)
        return td_fail(err, TD_INVALID_MODEL,
                       "the archive holds %zu checkpoints; zip each by itself", pickles);
    if (!pickles && by_pytorch)
        return td_fail(err, TD_INVALID_MODEL,
                       "it has no data.pkl, so it is an archive of torch.export or torch.package, "
                       "not of torch.save; " SAVE_AGAIN);
    if (!pickles)
        return TD_OK;
    c->directory.data = pickle->name.data;
    c->directory.length = (size_t)(td_base_name(pickle->name.data) - pickle->name.data);
    TD_TRY(read_byte_order(c, err));
    TD_TRY(read_zipped_pickle(&c->root, c, pickle_name, err));
    return read_zipped_pickle(&c->constants, c, "constants.pkl", err);
}

/* ---- Legacy ---- */

static td_text key_of(td_py id)
{
    td_text key = td_py_text(td_py_item(id, TD_ID_KEY));
    return (td_text){key.data, td_min(key.length, TD_MAX_NAME_BYTES)};
}

static int key_order(const void *a, const void *b)
{
    return td_text_compare(key_of(*(const td_py *)a), key_of(*(const td_py *)b));
}

static int compare_key(const void *key, const void *id)
{
    return td_text_compare(*(const td_text *)key, key_of(*(const td_py *)id));
}

/* Only the pickle knows the size of a storage's elements, and so where the next one starts. */
static td_status read_storage(td_checkpoint *c, td_text key, td_error *err)
{
    const td_buffer *ids = &c->pickles.persistent_ids;
    size_t id_count = TD_ITEM_COUNT(ids, td_py);
    const td_py *id = id_count ? bsearch(&key, ids->data, id_count, sizeof *id, compare_key) : NULL;
    if (!id)
        return td_fail(err, TD_INVALID_MODEL, "nothing refers to its storage '%.*s'" TD_CORRUPT,
                       TD_SHOW(key));
    const td_torch_type *type = td_torch_type_of(td_py_item(*id, TD_ID_CLASS));
    if (!type)
        return td_fail(err, TD_INVALID_MODEL,
                       "the storage class '%.*s' is unknown, which hides where the other storages "
                       "lie; " SAVE_AGAIN,
                       TD_SHOW(td_py_text(td_py_item(*id, TD_ID_CLASS))));

    uint8_t count[8];
    td_take_into(c->in, count, sizeof count);
    TD_TRY(td_cursor_check(c->in, err));
    td_zip_member storage = {.name = key, .offset = td_tell(c->in)};
    td_py stated = td_py_item(*id, TD_ID_COUNT);
    if (stated.kind != TD_PY_INT || (uint64_t)stated.integer != td_load_u64(count) ||
        !td_mul_size(&storage.bytes, td_load_u64(count), type->bytes))
        return td_fail(err, TD_INVALID_MODEL,
                       "storage '%.*s' is not of the size that the pickle says; wait for the "
                       "download to finish, or download it again",
                       TD_SHOW(key));
    if (storage.bytes > td_remaining(c->in))
        return td_fail_truncated(err, td_cursor_size(c->in), storage.offset + storage.bytes);
    td_skip(c->in, storage.bytes);
    td_buffer_append(&c->zip.members, &storage, sizeof storage);
    return td_buffer_check(&c->zip.members, err);
}

/* The third pickle tells the writer's byte order, but storages were always written little-endian.
 */
static td_status read_legacy(td_checkpoint *c, td_error *err)
{
    enum { MAGIC, VERSION, SYSTEM, OBJECT, KEYS, PICKLE_COUNT };
    td_py pickles[PICKLE_COUNT];
    for (size_t i = 0; i < PICKLE_COUNT; i++)
        TD_TRY(td_pickle_read(&pickles[i], &c->pickles, c->in, err));
    c->root = pickles[OBJECT];
    td_buffer_sort(&c->pickles.persistent_ids, sizeof(td_py), key_order);
    for (size_t i = 0; i < td_py_count(pickles[KEYS]); i++)
        TD_TRY(read_storage(c, td_py_text(td_py_item(pickles[KEYS], i)), err));
    c->legacy_end = td_tell(c->in);
    return td_zip_sort(&c->zip, err);
}

/* ---- Other files under a checkpoint's name ---- */

/* Python's own .pth files are lines of paths, imports and comments. An error message that was saved
 * in place of a download is text too, but starts with words. */
static bool is_path_file(const char *name, td_text head)
{
    for (size_t i = 0; i < head.length; i++)
        if ((uint8_t)head.data[i] < ' ' && !memchr("\t\r\n", head.data[i], 3))
            return false;
    td_text line, word, rest = td_text_trim(head);
    td_text_next(&line, &rest, '\n');
    td_text_next(&word, &line, ' ');
    return td_ends_with(name, ".pth") && td_is_utf8(word) &&
           (!line.data || td_text_is(word, "import") || memchr(word.data, '#', word.length) ||
            memchr(word.data, '/', word.length) || memchr(word.data, '\\', word.length));
}

static bool is_tar(td_text head)
{
    enum { MAGIC_AT = 257 };
    return head.length >= MAGIC_AT + 5 && memcmp(head.data + MAGIC_AT, "ustar", 5) == 0;
}

td_status td_checkpoint_read(td_checkpoint *checkpoint, td_cursor *in, td_error *err)
{
    *checkpoint = (td_checkpoint){.in = in, .directory = td_text_of("")};
    td_text head = td_cursor_peek(in, TD_HEAD_BYTES);
    head.length = td_min(head.length, TD_HEAD_BYTES);
    if (td_is_zip(head))
        return read_zip(checkpoint, is_zipped_by_pytorch(head), err);
    if (is_legacy(head))
        return read_legacy(checkpoint, err);
    if (head.length && (uint8_t)head.data[0] == PROTO)
        return td_pickle_read(&checkpoint->root, &checkpoint->pickles, in, err);
    if (is_path_file(td_cursor_name(in), head))
        return TD_OK;
    if (is_tar(head))
        return td_fail(err, TD_INVALID_MODEL,
                       "the file is a tar archive; unpack it or, if it is a checkpoint of PyTorch "
                       "0.1, " SAVE_AGAIN);
    return td_fail(err, TD_INVALID_MODEL,
                   "this is not a PyTorch checkpoint: it is neither a zip nor a pickle; wait for "
                   "the download to finish, or download it again");
}

void td_checkpoint_free(td_checkpoint *checkpoint)
{
    td_pickles_free(&checkpoint->pickles);
    td_zip_free(&checkpoint->zip);
    td_buffer_free(&checkpoint->scratch);
}

td_status td_checkpoint_storage(const td_zip_member **storage, td_checkpoint *checkpoint,
                                const char *folder, td_text key, td_error *err)
{
    td_zip_member *member;
    TD_TRY(find_member(&member, checkpoint, checkpoint->is_zip ? folder : "", key, err));
    *storage = member;
    return member ? TD_OK
                  : td_fail(err, TD_INVALID_MODEL, "its storage '%.*s' is missing" TD_CORRUPT,
                            TD_SHOW(td_text_in(&checkpoint->scratch)));
}
