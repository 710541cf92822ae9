#include "core/formats/pytorch/qtensor.h"

#include "core/base/util.h"
#include "core/formats/table.h"
#include "kernels/plain.h"

enum { CHUNK_CODES = 4096, HELD_CHANNELS = 1024 };

static td_dtype type_of_codes(const char *name)
{
    static const struct {
        const char *name;
        td_dtype codes;
    } types[] = {{"torch.qint8", TD_I8},
                 {"torch.quint8", TD_U8},
                 {"torch.qint32", TD_I32},
                 {"torch.quint4x2", TD_U4},
                 {"torch.quint2x4", TD_U2}};
    for (size_t i = 0; i < TD_COUNT(types); i++)
        if (strcmp(name, types[i].name) == 0)
            return types[i].codes;
    return TD_DTYPE_UNKNOWN;
}

/* How many elements of the storage the tensor spans; false if that overflows. */
static bool measure_span(uint64_t *span, const td_tensor_spec *spec)
{
    bool is_empty = false;
    *span = 1;
    for (uint64_t axis = 0, step; axis < spec->rank; axis++) {
        is_empty |= !spec->shape[axis];
        if (!td_mul_size(&step, td_max(spec->shape[axis], 1) - 1, spec->strides[axis]) ||
            !td_add_size(span, *span, step))
            return false;
    }
    *span = is_empty ? 0 : *span;
    return *span <= TD_MAX_ELEMENTS;
}

/* A code's place in the storage gives its channel if each other axis either stays within one
 * channel's run, or steps over whole rounds of the channels. Every memory format does. */
static bool plan_channels(td_qtensor *q, const td_tensor_spec *spec)
{
    uint64_t channels = spec->shape[q->axis], run = spec->strides[q->axis], within = 0;
    q->channels = td_max(channels, 1);
    q->channel_run = channels > 1 ? run : UINT64_MAX;
    if ((q->scales.dtype != TD_F64 && q->scales.dtype != TD_F32) ||
        (q->zeros.dtype != TD_I64 && q->zeros.dtype != TD_F32))
        return false;
    for (size_t axis = 0; channels > 1 && run && axis < spec->rank; axis++)
        if (axis != q->axis && spec->shape[axis] && spec->strides[axis] % (run * channels))
            within += (spec->shape[axis] - 1) * spec->strides[axis];
    return within < q->channel_run;
}

bool td_qtensor_plan(td_qtensor *q, td_tensor_spec *spec, const td_zip_member *storage,
                     uint64_t skip)
{
    const td_dtype_info *type = &td_dtypes[q->codes = type_of_codes(spec->dtype)];
    uint64_t span;
    q->channels = 1;
    q->channel_run = UINT64_MAX;
    if (!q->codes || !measure_span(&span, spec) || (q->has_channels && !plan_channels(q, spec)))
        return false;
    /* torch itself reads a view of codes that share bytes from the wrong place. */
    bool is_view = skip;
    for (uint64_t axis = spec->rank, dense = 1; axis-- > 0; dense *= spec->shape[axis])
        is_view |= spec->shape[axis] > 1 && spec->strides[axis] != dense;
    uint64_t bytes = td_ceil_div(span, type->block_elements) * type->block_bytes;
    if ((is_view && type->block_elements > 1) || skip > storage->bytes ||
        bytes > storage->bytes - skip)
        return false;
    spec->flags = TD_TENSOR_PACKED;
    spec->offset = storage->offset + skip;
    spec->bytes = bytes;
    spec->detail = q;
    spec->detail_size = sizeof *q;
    return true;
}

/* ---- Decoding ---- */

/* A whole tensor's zero point is subtracted here, before a large code is rounded. */
static void read_codes(float *dst, td_cursor *in, const td_tensor_spec *tensor, uint64_t first,
                       size_t count)
{
    const td_qtensor *q = tensor->detail;
    td_dtype codes = q->codes;
    int zero = q->zero;
    size_t each = td_dtypes[codes].block_elements, size = td_dtypes[codes].block_bytes;
    size_t skip = first % each;
    uint8_t bytes[CHUNK_CODES * sizeof(int32_t)];
    td_seek(in, tensor->offset + first / each * size);
    td_take_into(in, bytes, td_ceil_div(skip + count, each) * size);
    if (codes == TD_I8)
        for (size_t i = 0; i < count; i++)
            dst[i] = (float)((int8_t)bytes[i] - zero);
    else if (codes == TD_U8)
        for (size_t i = 0; i < count; i++)
            dst[i] = (float)(bytes[i] - zero);
    else if (codes == TD_I32)
        for (size_t i = 0; i < count; i++)
            dst[i] = (float)(td_read_i32(bytes + 4 * i) - zero);
    else
        for (size_t i = 0, bits = 8 / each, at = skip * bits; i < count; i++, at += bits)
            dst[i] = (float)((bytes[at / 8] >> at % 8 & ((1 << bits) - 1)) - zero);
}

static void read_list(double *dst, td_cursor *in, td_qtensor_list list, uint64_t first,
                      size_t count)
{
    uint8_t bytes[HELD_CHANNELS * sizeof(double)];
    size_t size = td_dtypes[list.dtype].block_bytes;
    td_seek(in, list.offset + first * size);
    td_take_into(in, bytes, count * size);
    for (const uint8_t *at = bytes; at < bytes + count * size; at += size)
        *dst++ = list.dtype == TD_F64   ? td_load_f64(at)
                 : list.dtype == TD_F32 ? (double)td_load_f32(at)
                                        : (double)td_read_i64(at);
}

/* The roundings are torch's: the difference is a float, and the scale of a channel is a double,
 * while that of a whole tensor is first rounded to a float. */
td_status td_qtensor_read_values(float *dst, td_cursor *in, const td_tensor_spec *tensor,
                                 uint64_t first, size_t count, td_error *err)
{
    const td_qtensor *q = tensor->detail;
    for (size_t done = 0; done < count; done += CHUNK_CODES)
        read_codes(dst + done, in, tensor, first + done, td_min(count - done, CHUNK_CODES));

    double scales[HELD_CHANNELS], zeros[HELD_CHANNELS];
    scales[0] = (double)(float)q->scale;
    zeros[0] = 0;
    uint64_t held_first = 0, held_count = !q->has_channels;
    uint64_t channel = first / q->channel_run % q->channels;
    uint64_t run = q->channel_run - first % q->channel_run;
    for (; count; dst += run, count -= run, run = q->channel_run) {
        if (channel - held_first >= held_count) {
            held_first = channel;
            held_count =
                td_min(td_min(q->channels - channel, count / q->channel_run + 2), HELD_CHANNELS);
            read_list(scales, in, q->scales, held_first, held_count);
            read_list(zeros, in, q->zeros, held_first, held_count);
        }
        double scale = scales[channel - held_first];
        float zero = (float)zeros[channel - held_first];
        run = td_min(run, count);
        for (size_t i = 0; i < run; i++)
            dst[i] = (float)((double)(dst[i] - zero) * scale);
        channel = channel + 1 < q->channels ? channel + 1 : 0;
    }
    return td_cursor_check(in, err);
}
