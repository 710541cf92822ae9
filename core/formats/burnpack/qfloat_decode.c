#include <math.h>

#include "core/base/util.h"
#include "core/formats/burnpack/qfloat.h"
#include "kernels/plain.h"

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

/* Scales come through the cursor's window. Codes go around it, so neither evicts the other. */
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
    if (d->q->code_bits == 8) /* a constant width makes each a loop of its own */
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
