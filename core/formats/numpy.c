/* npy holds one array, and npz is a zip of npy files.
 *
 *   | "\x93NUMPY" | u8 major | u8 minor | length | Python dict literal | data |
 *                                                 ^ text_start          ^ data_start
 *
 * The dict's length is a u16 in version 1, and a u32 since. */
#include <stdio.h>
#include <stdlib.h>

#include "core/base/text.h"
#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"
#include "core/formats/zip.h"
#include "kernels/number.h"

/* ---- The header ---- */

/* Enough of the start of a file to tell the length of its header. */
enum { PREFIX_BYTES = 12 };

typedef struct npy_header {
    uint32_t version;
    size_t text_start, data_start;
    char descr[64]; /* such as "<f4"; "structured" for a list of fields */
    bool fortran_order;
    size_t ndim;
    uint64_t shape[TD_MAX_RANK];
} npy_header;

enum { MAGIC_BYTES = 6, MAX_HEADER_BYTES = 1 << 20 };

typedef struct scanner {
    const char *at, *end;
} scanner;

static bool is_npy(td_text head)
{
    return head.length >= MAGIC_BYTES && memcmp(head.data, "\x93NUMPY", MAGIC_BYTES) == 0;
}

/* Fills the version and both starts. */
static td_status read_prefix(npy_header *header, td_text prefix, td_error *err)
{
    if (prefix.length < PREFIX_BYTES)
        return td_fail(err, TD_INVALID_MODEL,
                       "it is truncated: %zu bytes cannot hold an npy header; download it again",
                       prefix.length);
    if (!is_npy(prefix))
        return td_fail(err, TD_INVALID_MODEL,
                       "this is not an npy file: it lacks the magic bytes; download it again, or "
                       "write it with numpy.save");
    uint8_t version = (uint8_t)prefix.data[MAGIC_BYTES];
    if (version < 1 || version > 3)
        return td_fail(err, TD_INVALID_MODEL,
                       "npy version %u is unknown: 1 to 3 are read; update tensord, or download "
                       "the file again",
                       version);
    size_t length = version == 1 ? td_load_u16(prefix.data + 8) : td_load_u32(prefix.data + 8);
    if (length > MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes in an npy header", MAX_HEADER_BYTES);
    *header = (npy_header){.version = version, .text_start = version == 1 ? 10 : 12};
    header->data_start = header->text_start + length;
    return TD_OK;
}

/* The next character that is not white space; NUL at the end. */
static char peek(scanner *s)
{
    while (s->at < s->end && *s->at && strchr(" \t\r\n", *s->at))
        s->at++;
    return (char)(s->at < s->end ? *s->at : '\0');
}

static bool accept_token(scanner *s, const char *token)
{
    size_t length = strlen(token);
    if (!peek(s) || length > (size_t)(s->end - s->at) || memcmp(s->at, token, length) != 0)
        return false;
    s->at += length;
    return true;
}

/* Escapes are left as they stand: only the names of fields have any. */
static bool parse_string(td_text *text, scanner *s)
{
    accept_token(s, "u"); /* Python 2 */
    char quote = peek(s);
    if (quote != '\'' && quote != '"')
        return false;
    text->data = ++s->at;
    while (s->at < s->end && *s->at != quote)
        s->at += *s->at == '\\' && s->end - s->at > 1 ? 2 : 1;
    text->length = (size_t)(s->at - text->data);
    return accept_token(s, (const char[]){quote, '\0'});
}

static bool skip_list(scanner *s)
{
    td_text unused;
    size_t depth = 0;
    for (char c; (c = peek(s));) {
        if (c == '\'' || c == '"') {
            parse_string(&unused, s);
            continue;
        }
        s->at++;
        depth += c == '[';
        if (c == ']' && --depth == 0)
            return true;
    }
    return false;
}

static bool parse_descr(npy_header *header, scanner *s)
{
    td_text descr = td_text_of("structured");
    if (!(peek(s) == '[' ? skip_list(s) : parse_string(&descr, s)) ||
        memchr(descr.data, '\0', descr.length))
        return false;
    return snprintf(header->descr, sizeof header->descr, "%.*s", TD_SHOW(descr)) > 0;
}

static bool parse_order(npy_header *header, scanner *s)
{
    header->fortran_order = accept_token(s, "True");
    return header->fortran_order || accept_token(s, "False");
}

/* Counts every axis, even past TD_MAX_RANK. */
static bool parse_shape(npy_header *header, scanner *s)
{
    if (!accept_token(s, "("))
        return false;
    for (header->ndim = 0; !accept_token(s, ")"); header->ndim++) {
        td_text digits = {s->at, 0};
        for (; s->at < s->end && *s->at >= '0' && *s->at <= '9'; s->at++)
            digits.length++;
        uint64_t size;
        accept_token(s, "L"); /* Python 2 */
        if (!td_parse_u64(&size, digits) || (!accept_token(s, ",") && peek(s) != ')'))
            return false;
        if (header->ndim < TD_MAX_RANK)
            header->shape[header->ndim] = size;
    }
    return true;
}

static bool parse_dict(npy_header *header, scanner *s)
{
    unsigned descrs = 0, orders = 0, shapes = 0;
    if (!accept_token(s, "{"))
        return false;
    while (!accept_token(s, "}")) {
        td_text key;
        if (!parse_string(&key, s) || !accept_token(s, ":"))
            return false;
        bool is_valid = td_text_is(key, "descr")           ? !descrs++ && parse_descr(header, s)
                        : td_text_is(key, "fortran_order") ? !orders++ && parse_order(header, s)
                        : td_text_is(key, "shape")         ? !shapes++ && parse_shape(header, s)
                                                           : false;
        if (!is_valid || (!accept_token(s, ",") && peek(s) != '}'))
            return false;
    }
    return descrs && orders && shapes && !peek(s);
}

/* Fills the rest of the header, from the bytes [0, data_start). */
static td_status read_dict(npy_header *header, const char *bytes, td_error *err)
{
    if (!parse_dict(header, &(scanner){bytes + header->text_start, bytes + header->data_start}))
        return td_fail(err, TD_INVALID_MODEL,
                       "its npy header is not a dict of descr, fortran_order and shape" TD_CORRUPT);
    if (header->ndim > TD_MAX_RANK)
        return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
    return TD_OK;
}

/* ---- Arrays ---- */

static const char extension[] = ".npy";

typedef struct array {
    npy_header header;
    uint64_t strides[TD_MAX_RANK];
    td_dtype dtype;
    uint64_t bytes; /* wraps only for a shape that the builder refuses */
    td_tensor_spec spec;
} array;

static td_dtype dtype_of(const char *descr)
{
    descr += strchr("<>|=", descr[0]) != NULL;
    if (strcmp(descr, "f1") == 0) /* the only type of ml_dtypes that is not saved as void */
        return TD_F8_E5M2;
    for (size_t t = 0; t < TD_DTYPE_COUNT; t++)
        if (td_dtypes[t].npy_descr && strcmp(td_dtypes[t].npy_descr + 1, descr) == 0)
            return (td_dtype)t;
    return TD_DTYPE_UNKNOWN;
}

/* Fills the spec from the header, except for the array's offset and length in the file. */
static td_status describe(array *a, td_text name, const char *header_bytes, td_error *err)
{
    const npy_header *header = &a->header;
    TD_TRY(read_dict(&a->header, header_bytes, err));
    uint64_t elements = 1;
    for (size_t i = 0; i < header->ndim; i++) {
        size_t axis = header->fortran_order ? i : header->ndim - 1 - i;
        a->strides[axis] = elements;
        elements *= header->shape[axis];
    }
    a->dtype = dtype_of(header->descr);
    if (a->dtype == TD_DTYPE_UNKNOWN && td_dtype_by_name(header->descr) != TD_DTYPE_UNKNOWN)
        return td_fail(err, TD_INVALID_MODEL, "'%s' is no NumPy type" TD_CORRUPT, header->descr);
    a->bytes = elements * td_dtypes[a->dtype].block_bytes;
    bool known = a->dtype != TD_DTYPE_UNKNOWN;
    a->spec = (td_tensor_spec){.struct_size = sizeof a->spec,
                               .flags = known && header->descr[0] == '>' ? TD_TENSOR_BIG_ENDIAN : 0,
                               .name = name.data,
                               .name_length = name.length,
                               .dtype = known ? td_dtypes[a->dtype].name : header->descr,
                               .rank = header->ndim,
                               .shape = header->shape,
                               .strides = a->strides};
    return TD_OK;
}

static void warn_of_trailing_bytes(td_builder *table, const array *a, uint64_t trailing)
{
    if (trailing && a->dtype != TD_DTYPE_UNKNOWN)
        td_builder_warn(table, "'%.*s' is followed by %" PRIu64 " trailing byte%s",
                        TD_SHOW(((td_text){a->spec.name, a->spec.name_length})), trailing,
                        td_plural(trailing));
}

/* Leaves the cursor after the array, or at the end of the file if its size is unknown. */
static td_status add_array(array *a, td_builder *table, td_text name, td_cursor *in, td_error *err)
{
    TD_TRY(read_prefix(&a->header, td_cursor_peek(in, PREFIX_BYTES), err));
    const char *header_bytes = td_take_bytes(in, a->header.data_start);
    TD_TRY(td_cursor_check(in, err));
    TD_TRY(describe(a, name, header_bytes, err));
    a->spec.offset = td_tell(in);
    a->spec.bytes = td_remaining(in);
    if (a->dtype != TD_DTYPE_UNKNOWN)
        a->spec.flags |= TD_TENSOR_UNSIZED;
    TD_TRY(td_builder_add(table, &a->spec, err));
    td_skip(in, td_min(a->dtype != TD_DTYPE_UNKNOWN ? a->bytes : UINT64_MAX, td_remaining(in)));
    return TD_OK;
}

static bool has_next_array(td_cursor *in)
{
    return td_remaining(in) >= PREFIX_BYTES && is_npy(td_cursor_peek(in, PREFIX_BYTES));
}

/* Calling numpy.save again on an open file appends another array. */
static td_status read_npy(td_builder *table, td_cursor *in, td_error *err)
{
    array a;
    td_text stem = td_cursor_stem(in);
    TD_TRY(add_array(&a, table, stem, in, err));
    td_builder_set_version(table, a.header.version);
    if (has_next_array(in))
        td_builder_warn(table,
                        "%" PRIu64 " trailing bytes hold more arrays, which are served as "
                        "'%.*s#2' and so on",
                        td_remaining(in), TD_SHOW(stem));
    char name[TD_MAX_NAME_BYTES];
    for (uint64_t number = 2; has_next_array(in); number++) {
        snprintf(name, sizeof name, "%.*s#%" PRIu64, (int)stem.length, stem.data, number);
        TD_TRY(add_array(&a, table, td_text_of(name), in, err));
    }
    warn_of_trailing_bytes(table, &a, td_remaining(in));
    return TD_OK;
}

static td_status describe_member(array *a, const td_zip_member *member, td_cursor *in,
                                 td_error *err)
{
    char prefix[PREFIX_BYTES];
    size_t length = td_min(sizeof prefix, member->bytes);
    TD_TRY(td_zip_extract(prefix, member, length, in, err));
    TD_TRY(read_prefix(&a->header, (td_text){prefix, length}, err));
    if (a->header.data_start > member->bytes)
        return td_fail_truncated(err, member->bytes, a->header.data_start);

    char *bytes = malloc(a->header.data_start);
    td_text name = {member->name.data, member->name.length - strlen(extension)};
    td_status status =
        bytes ? td_zip_extract(bytes, member, a->header.data_start, in, err) : td_fail_memory(err);
    if (status == TD_OK)
        status = describe(a, name, bytes, err);
    free(bytes);
    return status;
}

static td_status add_member(td_builder *table, td_zip_member *member, td_cursor *in, td_error *err)
{
    array a = {0};
    TD_TRY(td_zip_locate(member, in, err));
    if (describe_member(&a, member, in, err) != TD_OK)
        return td_error_context(err, "member '%.*s'", TD_SHOW(member->name));
    warn_of_trailing_bytes(table, &a, member->bytes - a.header.data_start - a.bytes);
    return td_zip_add_tensor(table, a.spec, member, a.header.data_start, err);
}

static bool is_array(const td_zip_member *member)
{
    return td_ends_with(member->name.data, extension);
}

static td_status read_npz(td_builder *table, td_cursor *in, td_error *err)
{
    td_text head = td_cursor_peek(in, 4);
    if (head.length >= 2 && memcmp(head.data, "PK", 2) != 0)
        return td_fail(err, TD_INVALID_MODEL,
                       "this is not an npz file: it is no zip archive; download it again, or write "
                       "it with numpy.savez");
    td_zip zip = {0};
    td_status status = td_zip_read(&zip, in, err);
    for (size_t i = 0; status == TD_OK && i < TD_ITEM_COUNT(&zip.members, td_zip_member); i++) {
        td_zip_member *member = &TD_ITEMS(&zip.members, td_zip_member)[i];
        if (is_array(member))
            status = add_member(table, member, in, err);
        else
            td_builder_warn(table, "member '%.*s' is no .npy file, and is not served",
                            TD_SHOW(member->name));
    }
    td_zip_free(&zip);
    return status;
}

/* An archive that merely has arrays among its files, such as a Python package, is no model. */
static bool holds_only_arrays(const td_zip *zip)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&zip->members, td_zip_member); i++)
        if (!is_array(&TD_ITEMS(&zip->members, td_zip_member)[i]))
            return false;
    return true;
}

const td_format td_format_npy = {
    .importer = {.abi = TD_PLUGIN_ABI,
                 .struct_size = sizeof(td_importer),
                 .format = "npy",
                 .read_table = read_npy},
    .recognises = is_npy,
    .names = (const char *const[]){"*.npy", NULL},
    .ends_with_tensors = true,
};

const td_format td_format_npz = {
    .importer = {.abi = TD_PLUGIN_ABI,
                 .struct_size = sizeof(td_importer),
                 .format = "npz",
                 .read_table = read_npz,
                 .stream_open = td_zip_stream_open,
                 .stream_read = td_zip_stream_read,
                 .stream_close = td_zip_stream_close},
    .recognises_zip = holds_only_arrays,
    .names = (const char *const[]){"*.npz", NULL},
};
