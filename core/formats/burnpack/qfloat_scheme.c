/* Reads the three generations of Burn's QuantScheme, and works out the layout that one means. */
#include "core/base/util.h"
#include "core/formats/burnpack/qfloat.h"
#include "core/formats/table.h"

typedef struct number_name {
    const char *name;
    td_qfloat_number number;
    unsigned bits;
} number_name;

static const number_name code_names[] = {
    {"Q8F", TD_QFLOAT_INTEGER, 8}, {"Q8S", TD_QFLOAT_INTEGER, 8}, {"Q4F", TD_QFLOAT_INTEGER, 4},
    {"Q4S", TD_QFLOAT_INTEGER, 4}, {"Q2F", TD_QFLOAT_INTEGER, 2}, {"Q2S", TD_QFLOAT_INTEGER, 2},
    {"E4M3", TD_QFLOAT_E4M3, 8},   {"E5M2", TD_QFLOAT_E5M2, 8},   {"E2M1", TD_QFLOAT_E2M1, 4},
};

static const number_name scale_names[] = {
    {"F32", TD_QFLOAT_F32, 32},   {"F16", TD_QFLOAT_F16, 16},   {"BF16", TD_QFLOAT_BF16, 16},
    {"UE4M3", TD_QFLOAT_E4M3, 8}, {"UE8M0", TD_QFLOAT_E8M0, 8},
};

enum { WORD_BITS = 32, WORD_BYTES = 4 };

typedef struct plan {
    td_qfloat *q;
    const td_tensor_spec *tensor;
    bool is_old;        /* from before Burn 0.22, whose backends did not all agree on the layout */
    unsigned unit_bits; /* what codes are packed into */
    uint64_t elements;
} plan;

static const number_name *find_number(const number_name *names, size_t count, td_cbor item)
{
    for (size_t i = 0; i < count; i++)
        if (td_text_is(item.text, names[i].name))
            return &names[i];
    return NULL;
}

/* A key that came later may change what the others mean. `keys` ends with NULL. */
static bool has_only(td_cbor map, const char *const *keys)
{
    for (td_cbor key, value; td_cbor_next_pair(&key, &value, &map);) {
        const char *const *known = keys;
        while (*known && !td_text_is(key.text, *known))
            known++;
        if (!*known)
            return false;
    }
    return true;
}
#define HAS_ONLY(map, ...) has_only(map, (const char *const[]){__VA_ARGS__, NULL})

static bool is_none(td_cbor item)
{
    return item.type == TD_CBOR_NULL || item.type == TD_CBOR_ABSENT;
}

static bool read_scale_type(td_qfloat *q, td_cbor item)
{
    const number_name *scale = find_number(scale_names, TD_COUNT(scale_names), item);
    if (scale) {
        q->scale = scale->number;
        q->scale_bytes = scale->bits / 8;
    }
    return scale != NULL;
}

static bool read_block(const plan *p, td_cbor size)
{
    uint64_t extents[TD_QFLOAT_BLOCK_AXES];
    size_t stored;
    td_cbor used = td_cbor_get(size, "len");
    if (!HAS_ONLY(size, "storage", "len") || used.type != TD_CBOR_UINT ||
        !td_cbor_read_uints(extents, &stored, TD_COUNT(extents), td_cbor_get(size, "storage")) ||
        used.number > td_min(td_min(stored, TD_COUNT(extents)), p->tensor->rank))
        return false;
    for (size_t i = 0; i < used.number; i++) {
        if (extents[i] < 1 || extents[i] > UINT8_MAX)
            return false;
        p->q->block[used.number - 1 - i] = (uint8_t)extents[i];
    }
    return p->q->has_blocks = true;
}

static bool read_old_levels(const plan *p, td_cbor scheme)
{
    td_cbor size;
    td_text level = td_cbor_variant(&size, td_cbor_get(scheme, "level"));
    return HAS_ONLY(scheme, "value", "store", "mode", "param", "level") &&
           read_scale_type(p->q, td_cbor_get(scheme, "param")) &&
           (td_text_is(level, "Tensor") || (td_text_is(level, "Block") && read_block(p, size)));
}

static bool read_levels(const plan *p, td_cbor scheme)
{
    td_cbor whole = td_cbor_get(scheme, "tensor"), block = td_cbor_get(scheme, "block");
    if (!HAS_ONLY(scheme, "value", "store", "mode", "tensor", "block"))
        return false;
    if (is_none(block))
        return is_none(whole) || read_scale_type(p->q, whole);
    p->q->has_global_scale = !is_none(whole);
    return (is_none(whole) || td_text_is(whole.text, "F32")) && HAS_ONLY(block, "size", "dtype") &&
           read_scale_type(p->q, td_cbor_get(block, "dtype")) &&
           read_block(p, td_cbor_get(block, "size"));
}

static const char *read_codes(plan *p, td_cbor scheme)
{
    const number_name *code =
        find_number(code_names, TD_COUNT(code_names), td_cbor_get(scheme, "value"));
    if (!code)
        return "its value type is unknown";
    td_cbor axis;
    td_text store = td_cbor_variant(&axis, td_cbor_get(scheme, "store"));
    p->q->code = code->number;
    p->q->code_bits = td_text_is(store, "Native") ? 8 : code->bits;
    if (td_text_is(store, "U32") || td_text_is(store, "PackedU32"))
        p->unit_bits = WORD_BITS;
    else if (td_text_is(store, "Native") ||
             (td_text_is(store, "PackedNative") && code->number == TD_QFLOAT_E2M1))
        p->unit_bits = 8;
    else
        return "its store is unknown";
    bool along_last_axis =
        axis.type == TD_CBOR_ABSENT || (axis.type == TD_CBOR_UINT && !axis.number);
    return along_last_axis ? NULL : "it is packed along another axis than the last";
}

static uint64_t count_scales(const plan *p)
{
    uint64_t count = 1;
    for (size_t i = 0, ndim = p->tensor->rank; p->q->has_blocks && i < ndim; i++)
        count *= td_ceil_div(p->tensor->shape[ndim - 1 - i], td_qfloat_extent(p->q, i));
    return count;
}

/* Old CPU backends cut the flattened tensor into blocks, and the others cut rectangles. */
static bool blocks_are_runs(const plan *p)
{
    uint64_t outside = p->elements;
    bool inner_axes_whole = true;
    for (size_t i = 0, ndim = p->tensor->rank; outside && i < ndim; i++) {
        uint64_t length = p->tensor->shape[ndim - 1 - i], extent = td_qfloat_extent(p->q, i);
        outside /= length;
        if ((extent > 1 && !inner_axes_whole) || (length % extent != 0 && outside > 1))
            return false;
        inner_axes_whole &= extent == length;
    }
    return true;
}

/* Lines are either padded to whole units or run on. Only the length tells which. */
static const char *place_codes(const plan *p, uint64_t scale_count)
{
    td_qfloat *q = p->q;
    uint64_t line = td_qfloat_line_length(p->tensor), lines = line ? p->elements / line : 0;
    uint64_t per_unit = p->unit_bits / q->code_bits;
    uint64_t padded_line = td_ceil_div(line, per_unit) * per_unit;
    uint64_t padded_bytes = lines * td_ceil_div(line, per_unit) * (p->unit_bits / 8);
    uint64_t flat_bytes = td_ceil_div(p->elements * q->code_bits, 8);
    uint64_t scale_bytes = scale_count * q->scale_bytes + (q->has_global_scale ? sizeof(float) : 0);

    q->scales_start = p->tensor->bytes - scale_bytes;
    bool is_padded = q->scales_start == padded_bytes;
    bool is_flat = q->scales_start == flat_bytes ||
                   q->scales_start == td_ceil_div(flat_bytes, WORD_BYTES) * WORD_BYTES;
    q->line_codes = is_padded ? padded_line : line;
    if (p->tensor->bytes < scale_bytes || (!is_padded && !is_flat))
        return "its length does not fit its scheme and shape";
    if (p->is_old && is_padded && is_flat && lines > 1 && padded_line != line)
        return "its rows may or may not be padded";
    /* Old CPU backends write f32 whatever the scheme says. */
    if (p->is_old && q->scale != TD_QFLOAT_F32 && scale_count &&
        p->tensor->bytes == flat_bytes + scale_count * sizeof(float))
        return "its scales may be F32 or of the type that it states";
    return NULL;
}

const char *td_qfloat_plan(td_qfloat *q, td_cbor scheme, const td_tensor_spec *tensor)
{
    *q =
        (td_qfloat){.scale = TD_QFLOAT_F32, .scale_bytes = sizeof(float), .block = {1, 1, 1, 1, 1}};
    plan p = {q, tensor, .is_old = td_cbor_get(scheme, "level").type != TD_CBOR_ABSENT,
              .elements = 1};
    for (size_t axis = 0; axis < tensor->rank; axis++)
        if (!td_mul_size(&p.elements, p.elements, tensor->shape[axis]) ||
            p.elements > TD_MAX_ELEMENTS)
            return "its shape overflows";

    if (!td_text_is(td_cbor_get(scheme, "mode").text, "Symmetric"))
        return "its mode is not Symmetric";
    const char *problem = read_codes(&p, scheme);
    if (problem)
        return problem;
    if (!(p.is_old ? read_old_levels(&p, scheme) : read_levels(&p, scheme)))
        return "its scheme describes scales in an unknown way";
    if (p.is_old && !blocks_are_runs(&p))
        return "the backends of the Burn that wrote it disagree on what its blocks cover";
    return place_codes(&p, count_scales(&p));
}
