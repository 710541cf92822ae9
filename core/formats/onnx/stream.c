/* Decodes the numbers of a staged tensor, which may be packed, unpacked or any mix of the two. */
#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/onnx/tensor.h"

typedef struct number_stream {
    td_cursor *in;
    td_onnx_numbers numbers; /* zeroed for a constant that the file leaves out */
    td_span message, run;    /* what is left of each */
    uint64_t split;          /* the rest of a number that the last read ended within */
    size_t split_bytes;
} number_stream;

td_status td_onnx_stream_open(void **stream, td_cursor *in, const td_tensor_spec *tensor,
                              td_error *err)
{
    number_stream *s = *stream = malloc(sizeof *s);
    if (!s)
        return td_fail_memory(err);
    *s = (number_stream){.in = in, .message = {tensor->offset, tensor->offset + tensor->bytes}};
    if (tensor->detail)
        s->numbers = *(const td_onnx_numbers *)tensor->detail;
    else
        s->split_bytes = sizeof s->split;
    return TD_OK;
}

static bool has_more(number_stream *s)
{
    for (td_field f; !td_span_length(s->run) && td_next_field(&f, s->in, &s->message);)
        if (f.number == s->numbers.field && (f.wire == s->numbers.wire || f.wire == TD_WIRE_BYTES))
            s->run = f.payload;
    return td_span_length(s->run) > 0;
}

static size_t copy_floats(uint8_t *dst, number_stream *s, size_t length)
{
    td_seek(s->in, s->run.start);
    length = td_min(length, td_span_length(s->run));
    td_take_into(s->in, dst, length);
    s->run.start += length;
    return length;
}

/* Decodes the whole numbers that the cursor has at hand. Each is stored as 8 bytes, of which the
 * next overwrites the excess, so this stops short of the end of dst. */
static size_t decode_varints(uint8_t *dst, number_stream *s, size_t length)
{
    td_seek(s->in, s->run.start);
    td_text bytes = td_cursor_peek(s->in, TD_MAX_VARINT_BYTES);
    size_t end = td_min(bytes.length, td_span_length(s->run)), at = 0, done = 0;
    for (uint64_t value; length - done >= sizeof value; done += s->numbers.width) {
        size_t taken = td_parse_varint(&value, (td_text){bytes.data + at, end - at});
        if (!taken)
            break;
        memcpy(dst + done, &value, sizeof value);
        at += taken;
    }
    s->run.start += at;
    return done;
}

static size_t copy_split(uint8_t *dst, number_stream *s, size_t length)
{
    length = td_min(length, s->split_bytes);
    for (size_t i = 0; i < length; i++, s->split >>= 8)
        dst[i] = (uint8_t)s->split;
    s->split_bytes -= length;
    return length;
}

/* Returns how many bytes it gave; 0 at the end of the numbers, or after a fault. */
static size_t read_some(uint8_t *dst, number_stream *s, size_t length)
{
    if (s->split_bytes)
        return copy_split(dst, s, length);
    if (!has_more(s))
        return 0;
    if (s->numbers.wire != TD_WIRE_VARINT)
        return copy_floats(dst, s, length);
    size_t done = decode_varints(dst, s, length);
    if (done || !td_next_varint(&s->split, s->in, &s->run))
        return done;
    s->split_bytes = s->numbers.width;
    return copy_split(dst, s, length);
}

static td_status fail_count(td_error *err, const char *comparison)
{
    return td_fail(err, TD_INVALID_MODEL,
                   "it holds %s numbers than its shape says; the file is corrupt, so download or "
                   "export it again",
                   comparison);
}

td_status td_onnx_stream_read(void *stream, void *dst, size_t length, td_error *err)
{
    if (!length)
        return has_more(stream) ? fail_count(err, "more") : TD_OK;
    for (size_t done = 0, step; done < length; done += step) {
        step = read_some((uint8_t *)dst + done, stream, length - done);
        if (!step)
            return fail_count(err, "fewer");
    }
    return TD_OK;
}
