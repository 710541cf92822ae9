/* Burn's burnpack:
 *
 *   | "NRUB" | u16 version | u32 n | CBOR map, n bytes | padding | tensor data |
 *
 * Burn 0.20 and later pad to a multiple of 256 bytes. Burn 0.19 has no padding. */
#include <fnmatch.h>
#include <stdio.h>

#include "core/base/util.h"
#include "core/formats/builder.h"
#include "core/formats/burnpack/qfloat.h"
#include "core/formats/limits.h"
#include "core/formats/registry.h"

enum { PREAMBLE_BYTES = 10, VERSION = 1, ALIGNMENT = 256, FIRST_LOOK_BYTES = 64 * 1024 };

static const char *const plain_dtypes[] = {"F64", "F32", "F16", "BF16", "I64", "I32",
                                           "I16", "I8",  "U64", "U32",  "U16", "U8"};

typedef struct header {
    uint16_t version;
    uint64_t end;
    td_cbor map; /* lies in the cursor's window */
} header;

/* What the tensors' ranges show of the layout. */
typedef struct ranges {
    uint64_t end, used;
    bool any_unaligned;
} ranges;

static bool recognises(td_text head)
{
    return head.length >= 4 && !memcmp(head.data, "NRUB", 4); /* "BURN" as a little-endian u32 */
}

/* Reads in growing steps, so that garbage is refused before its claimed length is allocated. */
static td_cbor read_cbor(td_cursor *in, size_t length)
{
    for (size_t wanted = FIRST_LOOK_BYTES;; wanted *= 8) {
        td_text bytes = td_cursor_peek(in, td_min(wanted, length));
        td_cbor root = td_cbor_open((td_text){bytes.data, td_min(bytes.length, length)});
        if (root.type != TD_CBOR_CUT_SHORT || wanted >= length)
            return root;
    }
}

static td_status read_header(header *h, td_cursor *in, td_error *err)
{
    uint64_t size = td_cursor_size(in);
    if (size < PREAMBLE_BYTES)
        return td_fail_truncated(err, size, PREAMBLE_BYTES);
    if (!recognises(td_cursor_peek(in, 4)))
        return td_fail(err, TD_INVALID_MODEL,
                       "this is not a burnpack file: it lacks the magic bytes; wait for the "
                       "download to finish, or download it again");
    td_skip(in, 4);
    h->version = td_take_u16(in);
    uint32_t length = td_take_u32(in);
    h->end = PREAMBLE_BYTES + (uint64_t)length;
    if (h->version > VERSION)
        return td_fail(err, TD_INVALID_MODEL,
                       "burnpack version %u is unknown: 1 is read; update tensord, or download the "
                       "file again",
                       h->version);
    if (length > TD_MAX_HEADER_BYTES)
        return td_fail_limit(err, "bytes of header", TD_MAX_HEADER_BYTES);
    if (h->end > size)
        return td_fail_truncated(err, size, h->end);

    h->map = read_cbor(in, length);
    if (h->map.type == TD_CBOR_TOO_DEEP)
        return td_fail_limit(err, "levels of nesting", TD_MAX_NESTING);
    if (h->map.type != TD_CBOR_MAP)
        return td_fail(err, TD_INVALID_MODEL, "its index is not a well-formed CBOR map" TD_CORRUPT);
    return td_cursor_check(in, err);
}

/* ---- Tensors ---- */

/* A tensor's spec, and what the spec points to. */
typedef struct entry {
    td_tensor_spec spec;
    uint64_t shape[TD_MAX_RANK];
    char unknown_dtype[64];
    td_qfloat qfloat;
} entry;

/* Burn's GPU backends keep each bool in a u32. */
static td_status stage_wide_bools(td_tensor_spec *spec, td_error *err)
{
    uint64_t bytes = sizeof(uint32_t);
    bool fits = true;
    for (size_t axis = 0; axis < spec->rank; axis++)
        fits &= td_mul_size(&bytes, bytes, spec->shape[axis]);
    if (!fits || bytes != spec->bytes)
        return td_fail(err, TD_INVALID_MODEL,
                       "its %" PRIu64 " bytes are not 4 for each element" TD_CORRUPT, spec->bytes);
    spec->dtype = "BOOL";
    spec->flags |= TD_TENSOR_STAGED;
    return TD_OK;
}

static void plan_qfloat(entry *e, td_cbor scheme, td_builder *table)
{
    const char *problem = td_qfloat_plan(&e->qfloat, scheme, &e->spec);
    if (problem) {
        e->spec.dtype = "QFloat_unknown";
        td_builder_warn(table, "tensor '%.*s' cannot be decoded: %s",
                        TD_SHOW(((td_text){e->spec.name, e->spec.name_length})), problem);
        return;
    }
    e->spec.dtype = "QFloat";
    e->spec.flags |= TD_TENSOR_PACKED;
    e->spec.detail = &e->qfloat;
    e->spec.detail_size = sizeof e->qfloat;
}

static const char *find_plain_dtype(td_text name, td_cbor payload)
{
    bool is_bare = payload.type == TD_CBOR_ABSENT;
    if (td_text_is(name, "Bool") &&
        (is_bare || td_text_is(payload.text, "Native") || td_text_is(payload.text, "U8")))
        return "BOOL";
    for (size_t i = 0; is_bare && i < TD_COUNT(plain_dtypes); i++)
        if (td_text_is(name, plain_dtypes[i]))
            return plain_dtypes[i];
    return is_bare && td_text_is(name, "Flex32") ? "F32" : NULL;
}

static td_status read_dtype(entry *e, td_cbor dtype, td_builder *table, td_error *err)
{
    td_cbor payload;
    td_text name = td_cbor_variant(&payload, dtype);
    if (!name.length)
        return td_fail(err, TD_INVALID_MODEL, "it has no dtype" TD_CORRUPT);
    if (td_text_is(name, "Bool") && td_text_is(payload.text, "U32"))
        return stage_wide_bools(&e->spec, err);
    if (td_text_is(name, "QFloat"))
        plan_qfloat(e, payload, table);
    else
        e->spec.dtype = find_plain_dtype(name, payload);
    if (!e->spec.dtype) { /* the prefix keeps the name out of the dtype table */
        snprintf(e->unknown_dtype, sizeof e->unknown_dtype, "BURN_%.*s", TD_SHOW(name));
        e->spec.dtype = e->unknown_dtype;
    }
    return TD_OK;
}

static td_status read_descriptor(entry *e, td_cbor descriptor, td_builder *table, td_error *err)
{
    uint64_t range[2];
    size_t ends;
    if (!td_cbor_read_uints(e->shape, &e->spec.rank, TD_MAX_RANK,
                            td_cbor_get(descriptor, "shape")) ||
        !td_cbor_read_uints(range, &ends, 2, td_cbor_get(descriptor, "data_offsets")) || ends != 2)
        return td_fail(err, TD_INVALID_MODEL,
                       "it needs one shape and a pair of data_offsets" TD_CORRUPT);
    if (e->spec.rank > TD_MAX_RANK)
        return td_fail_limit(err, "axes in a tensor", TD_MAX_RANK);
    if (range[0] > range[1])
        return td_fail(err, TD_INVALID_MODEL, "its data_offsets run backwards" TD_CORRUPT);
    e->spec.offset = range[0];
    e->spec.bytes = range[1] - range[0];

    td_cbor param_id = td_cbor_get(descriptor, "param_id");
    if (param_id.type == TD_CBOR_UINT) {
        e->spec.flags |= TD_TENSOR_HAS_PARAM_ID;
        e->spec.param_id = param_id.number;
    }
    return read_dtype(e, td_cbor_get(descriptor, "dtype"), table, err);
}

static td_status read_tensors(td_builder *table, ranges *seen, td_cbor tensors, td_error *err)
{
    if (tensors.type != TD_CBOR_MAP)
        return td_fail(err, TD_INVALID_MODEL, "it needs one map of tensors" TD_CORRUPT);
    for (td_cbor name, descriptor; td_cbor_next_pair(&name, &descriptor, &tensors);) {
        if (name.type != TD_CBOR_TEXT)
            return td_fail(err, TD_INVALID_MODEL, "a tensor's name is not text" TD_CORRUPT);
        entry e = {.spec = {.struct_size = sizeof e.spec,
                            .name = name.text.data,
                            .name_length = name.text.length,
                            .shape = e.shape}};
        if (read_descriptor(&e, descriptor, table, err) != TD_OK)
            return td_error_context(err, "tensor '%.*s'", TD_SHOW(name.text));
        TD_TRY(td_builder_add(table, &e.spec, err));
        seen->end = td_max(seen->end, e.spec.offset + e.spec.bytes);
        seen->used += e.spec.bytes;
        seen->any_unaligned |= e.spec.offset % ALIGNMENT != 0;
    }
    return TD_OK;
}

/* ---- The two layouts ---- */

typedef enum layout { UNKNOWN_LAYOUT, UNPADDED, ALIGNED } layout;

static layout layout_of_writer(td_cbor metadata)
{
    char version[32];
    snprintf(version, sizeof version, "%.*s", TD_SHOW(td_cbor_get(metadata, "version").text));
    if (!td_text_is(td_cbor_get(metadata, "producer").text, "burn") || !version[0])
        return UNKNOWN_LAYOUT;
    return fnmatch("0.19.*", version, 0) && fnmatch("0.20.0-pre.[1-4]", version, 0) ? ALIGNED
                                                                                    : UNPADDED;
}

static bool are_zeros(td_cursor *in, uint64_t start, uint64_t end)
{
    td_seek(in, start);
    while (td_tell(in) < end && td_remaining(in))
        if (td_take_u8(in))
            return false;
    return true;
}

/* Both layouts are version 1. The size tells them apart only if the file is whole, so the padding,
 * the tensors' alignment and the writer's version are considered too. */
static layout find_layout(td_builder *table, td_cursor *in, const header *h, uint64_t padding,
                          const ranges *seen)
{
    uint64_t after_header = td_cursor_size(in) - h->end;
    layout stated = layout_of_writer(td_cbor_get(h->map, "metadata"));
    bool has_padding = are_zeros(in, h->end, h->end + padding);
    if (after_header == padding + seen->end && (has_padding || !seen->any_unaligned))
        return ALIGNED;
    if (!padding || !has_padding)
        return UNPADDED;
    if (seen->used < seen->end || (stated == ALIGNED && !seen->any_unaligned))
        return ALIGNED;
    if (after_header == seen->end && stated == UNKNOWN_LAYOUT && !seen->any_unaligned)
        td_builder_warn(table,
                        "its size fits Burn 0.19's layout, as which it is read, but also a "
                        "later file that lacks its last %" PRIu64 " byte%s",
                        padding, td_plural(padding));
    if (after_header == seen->end || (after_header < seen->end && seen->any_unaligned))
        return UNPADDED;
    return after_header < padding + seen->end ? ALIGNED : UNKNOWN_LAYOUT;
}

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    header h = {0};
    ranges seen = {0};
    TD_TRY(read_header(&h, in, err));
    TD_TRY(read_tensors(table, &seen, td_cbor_get(h.map, "tensors"), err));

    uint64_t padding = -h.end % ALIGNMENT, size = td_cursor_size(in);
    layout found = find_layout(table, in, &h, padding, &seen);
    uint64_t start = h.end + (found == UNPADDED ? 0 : padding);
    if (found == UNKNOWN_LAYOUT)
        return td_fail(err, TD_INVALID_MODEL,
                       "it has %" PRIu64 " bytes where %" PRIu64 " or %" PRIu64 " belong, and only "
                       "its size says where its data starts; download it again",
                       size, h.end + seen.end, start + seen.end);
    if (size > start + seen.end)
        td_builder_warn(table, "its last tensor is followed by %" PRIu64 " trailing byte%s",
                        size - start - seen.end, td_plural(size - start - seen.end));
    td_builder_set_data_start(table, start);
    td_builder_set_version(table, h.version);
    td_builder_set_alignment(table, found == ALIGNED && !seen.any_unaligned ? ALIGNMENT : 0);
    td_builder_forbid_overlap(table);
    return TD_OK;
}

/* ---- Metadata ---- */

static void report_pairs(td_meta *out, td_cbor map, bool are_variants)
{
    for (td_cbor key, value, payload; td_cbor_next_pair(&key, &value, &map);) {
        if (key.type != TD_CBOR_TEXT)
            continue;
        td_meta_key(out, key.text.data, key.text.length);
        td_cbor_variant(&payload, value);
        td_cbor_report(out, are_variants && payload.type != TD_CBOR_ABSENT ? payload : value);
    }
}

static td_status read_metadata(td_meta *out, td_cursor *in, td_error *err)
{
    header h = {0};
    TD_TRY(read_header(&h, in, err));
    td_cbor scalars = td_cbor_get(h.map, "scalars");
    if (scalars.type == TD_CBOR_MAP) {
        td_meta_key(out, "scalars", strlen("scalars"));
        td_meta_begin_map(out);
        report_pairs(out, scalars, true);
        td_meta_end(out);
    }
    report_pairs(out, td_cbor_get(h.map, "metadata"), false);
    return TD_OK;
}

/* ---- Bools of 4 bytes. The cursor is all the state that their stream needs. ---- */

static td_status stream_open(void **stream, td_cursor *in, const td_tensor_spec *tensor,
                             td_error *err)
{
    (void)tensor;
    *stream = in;
    return td_cursor_check(in, err);
}

static td_status stream_read(void *stream, void *dst, size_t length, td_error *err)
{
    for (size_t i = 0; i < length; i++)
        ((uint8_t *)dst)[i] = td_take_u32(stream) != 0;
    return td_cursor_check(stream, err);
}

static void stream_close(void *stream)
{
    (void)stream;
}

const td_format td_format_burnpack = {
    .importer = {.abi = TD_PLUGIN_ABI,
                 .struct_size = sizeof(td_importer),
                 .format = "burnpack",
                 .read_table = read_table,
                 .read_metadata = read_metadata,
                 .stream_open = stream_open,
                 .stream_read = stream_read,
                 .stream_close = stream_close,
                 .read_values = td_qfloat_read_values},
    .recognises = recognises,
    .names = (const char *const[]){"*.bpk", NULL},
    .ends_with_tensors = true,
};
