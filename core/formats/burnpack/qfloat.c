/* Reads the three generations of Burn's QuantScheme, and works out the layout that one means. */
#include "core/formats/burnpack/qfloat.h"

#include <math.h>

#include "core/base/util.h"
#include "core/formats/table.h"
#include "kernels/plain.h"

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

/* An unknown key may change what the others mean, so it is refused. `keys` ends with NULL. */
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

/* Each line may be padded to whole units, or follow the last directly. Only the length tells which.
 */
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

/* ---- Decoding ---- */

enum { CHUNK_BYTES = 4096 };

typedef struct decoder {
    td_cursor *in;
    const td_tensor_spec *tensor;
    const td_qfloat *q;
    uint64_t line_length;
    float global_scale;
    const float *code_values;
} decoder;

/* Each minifloat is an f16 with its fields moved into place, times a power of two. */
static inline float small_float(td_qfloat_number number, unsigned bits)
{
    if (number == TD_QFLOAT_E2M1)
        return td_f16_to_f32((uint16_t)((bits & 8) << 12 | (bits & 7) << 9)) * 0x1p14f;
    if (number == TD_QFLOAT_E5M2)
        return td_f16_to_f32((uint16_t)(bits << 8));
    if ((bits & 0x7F) == 0x7F)
        return NAN;
    return td_f16_to_f32((uint16_t)((bits & 0x80) << 8 | (bits & 0x7F) << 7)) * 0x1p8f;
}

/* Scales are read through the cursor's window and codes bypass it, so neither evicts the other. */
static float read_scale(const decoder *d, uint64_t index)
{
    td_seek(d->in, d->tensor->offset + d->q->scales_start + index * d->q->scale_bytes);
    const uint8_t *bytes = td_take_bytes(d->in, d->q->scale_bytes);
    if (!bytes)
        return 0;
    switch (d->q->scale) {
    case TD_QFLOAT_F32:
        return td_read_f32(bytes);
    case TD_QFLOAT_F16:
        return td_read_f16(bytes);
    case TD_QFLOAT_BF16:
        return td_read_bf16(bytes);
    case TD_QFLOAT_E8M0:
        return *bytes == UINT8_MAX ? NAN : ldexpf(1, *bytes - 127);
    default:
        return small_float(d->q->scale, *bytes);
    }
}

static uint64_t first_scale_of_line(const decoder *d, uint64_t line)
{
    uint64_t index = 0, stride = td_ceil_div(d->line_length, d->q->block[0]);
    for (size_t i = 1; d->q->has_blocks && i < d->tensor->rank; i++) {
        uint64_t length = d->tensor->shape[d->tensor->rank - 1 - i];
        uint64_t extent = td_qfloat_extent(d->q, i);
        index += line % length / extent * stride;
        line /= length;
        stride *= td_ceil_div(length, extent);
    }
    return index;
}

static void tabulate_codes(float *values, const td_qfloat *q)
{
    unsigned sign = 1u << (q->code_bits - 1);
    for (unsigned code = 0; code < 2 * sign; code++)
        values[code] = q->code == TD_QFLOAT_INTEGER ? (float)((int)(code ^ sign) - (int)sign)
                                                    : small_float(q->code, code);
}

/* The first code is in the lowest bits. */
static inline void look_up(float *dst, const float *values, const uint8_t *codes, unsigned bits,
                           size_t first, size_t count)
{
    for (size_t i = 0, per_byte = 8 / bits, at = first; i < count; i++, at++)
        dst[i] =
            values[(unsigned)codes[at / per_byte] >> at % per_byte * bits & ((1u << bits) - 1)];
}

static void unpack(float *dst, const decoder *d, const uint8_t *codes, size_t first, size_t count)
{
    if (d->q->code_bits == 8) /* a constant width lets the compiler specialise each loop */
        look_up(dst, d->code_values, codes, 8, first, count);
    else if (d->q->code_bits == 4)
        look_up(dst, d->code_values, codes, 4, first, count);
    else
        look_up(dst, d->code_values, codes, 2, first, count);
}

static void scale_line(float *values, const decoder *d, uint64_t line, uint64_t column,
                       size_t count)
{
    uint64_t extent = d->q->has_blocks ? d->q->block[0] : d->line_length;
    uint64_t index = first_scale_of_line(d, line) + column / extent;
    float global_scale = d->global_scale;
    for (size_t at = 0, end = extent - column % extent; at < count; end += extent) {
        float scale = read_scale(d, index++);
        for (size_t stop = td_min(end, count); at < stop; at++)
            values[at] = values[at] * scale * global_scale;
    }
}

static uint64_t code_index(const decoder *d, uint64_t element)
{
    return element / d->line_length * d->q->line_codes + element % d->line_length;
}

/* Decodes as many of the elements as one read covers, and returns how many that was. */
static size_t decode_chunk(float *dst, const decoder *d, uint64_t first, size_t count)
{
    uint8_t codes[CHUNK_BYTES];
    uint64_t per_byte = 8 / d->q->code_bits, start = code_index(d, first) / per_byte;
    size_t length = td_min(code_index(d, first + count - 1) / per_byte + 1 - start, sizeof codes);
    td_seek(d->in, d->tensor->offset + start);
    td_take_into(d->in, codes, length);

    size_t done = 0;
    for (size_t at, step; done < count; done += step) {
        at = code_index(d, first + done) - start * per_byte;
        if (at >= length * per_byte)
            break;
        uint64_t line = (first + done) / d->line_length, column = (first + done) % d->line_length;
        step = td_min(td_min(count - done, d->line_length - column), length * per_byte - at);
        unpack(dst + done, d, codes, at, step);
        scale_line(dst + done, d, line, column, step);
    }
    return done;
}

td_status td_qfloat_read_values(float *dst, td_cursor *in, const td_tensor_spec *tensor,
                                uint64_t first, size_t count, td_error *err)
{
    float code_values[UINT8_MAX + 1];
    tabulate_codes(code_values, tensor->detail);
    decoder d = {in, tensor, tensor->detail, td_qfloat_line_length(tensor), 1, code_values};
    if (d.q->has_global_scale) {
        td_seek(in, tensor->offset + tensor->bytes - sizeof d.global_scale);
        td_take_into(in, &d.global_scale, sizeof d.global_scale);
    }
    for (size_t done = 0; done < count;)
        done += decode_chunk(dst + done, &d, first + done, count - done);
    return td_cursor_check(in, err);
}
