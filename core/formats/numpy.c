/* npy, one array after its header; and npz, a zip of them. */
#include <stdio.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/limits.h"
#include "core/formats/npy_header.h"
#include "core/formats/registry.h"
#include "core/formats/zip.h"

static const char extension[] = ".npy";

typedef struct array {
    td_npy_header header;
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

/* From the bytes before its data. The spec lacks only the array's place in the file. */
static td_status describe(array *a, td_text name, const char *header_bytes, td_error *err)
{
    const td_npy_header *header = &a->header;
    TD_TRY(td_npy_read_dict(&a->header, header_bytes, err));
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
        td_builder_warn(table, "%" PRIu64 " trailing bytes follow '%.*s'", trailing,
                        TD_SHOW(((td_text){a->spec.name, a->spec.name_length})));
}

/* Leaves the cursor after the array, or at the end of the file if its size is unknown. */
static td_status add_array(array *a, td_builder *table, td_text name, td_cursor *in, td_error *err)
{
    TD_TRY(td_npy_read_prefix(&a->header, td_cursor_peek(in, TD_NPY_PREFIX_BYTES), err));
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
    return td_remaining(in) >= TD_NPY_PREFIX_BYTES &&
           td_is_npy(td_cursor_peek(in, TD_NPY_PREFIX_BYTES));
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
    char prefix[TD_NPY_PREFIX_BYTES];
    size_t length = td_min(sizeof prefix, member->bytes);
    TD_TRY(td_zip_extract(prefix, member, length, in, err));
    TD_TRY(td_npy_read_prefix(&a->header, (td_text){prefix, length}, err));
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
    .recognises = td_is_npy,
    .names = (const char *const[]){"*.npy", NULL},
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
