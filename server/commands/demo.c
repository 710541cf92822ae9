#include "server/commands/demo.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "core/base/text.h"
#include "core/base/util.h"
#include "kernels/dtype.h"
#include "kernels/number.h"

enum { WIDTH = 256, BLOCK = 32, GGUF_ALIGNMENT = 32, GGUF_STRING = 8 };

static const struct {
    const char *name;
    unsigned rows;
    td_dtype quantized;
} tensors[] = {
    {"embed.weight", 512, TD_Q8_0},
    {"layers.0.attn.weight", 256, TD_Q4_0},
    {"layers.0.mlp.weight", 1024, TD_Q4_0},
};

/* A ripple pattern: the values are as small as real weights, and easy to recognise in a plot. */
static float weight(size_t tensor, size_t element)
{
    size_t row = element / WIDTH, column = element % WIDTH;
    return 0.05f * sinf((float)(row + 1) * 0.11f + (float)tensor) * cosf((float)column * 0.07f);
}

static void put(td_buffer *out, uint64_t value, size_t bytes)
{
    td_buffer_append(out, &value, bytes);
}

static void put_string(td_buffer *out, const char *text)
{
    put(out, strlen(text), 8);
    td_buffer_puts(out, text);
}

static void pad(td_buffer *out, char filler, size_t alignment)
{
    while (!out->failed && out->length % alignment != 0)
        put(out, (uint8_t)filler, 1);
}

static void make_safetensors(td_buffer *out)
{
    put(out, 0, 8);
    td_buffer_puts(out, "{\"__metadata__\":{\"name\":\"tensord demo\",\"producer\":\"tensord\"}");
    for (size_t t = 0, at = 0; t < TD_COUNT(tensors); t++) {
        size_t end = at + sizeof(float) * tensors[t].rows * WIDTH;
        td_buffer_printf(out,
                         ",\"%s\":{\"dtype\":\"F32\",\"shape\":[%u,%d],\"data_offsets\":[%zu,%zu]}",
                         tensors[t].name, tensors[t].rows, WIDTH, at, end);
        at = end;
    }
    td_buffer_puts(out, "}");
    pad(out, ' ', 8);
    if (!out->failed)
        memcpy(out->data, &(uint64_t){out->length - 8}, 8);
    for (size_t t = 0; t < TD_COUNT(tensors); t++)
        for (size_t i = 0; i < (size_t)tensors[t].rows * WIDTH; i++)
            put(out, td_bits_of(weight(t, i)), 4);
}

static void put_block(td_buffer *out, size_t tensor, size_t first)
{
    bool nibbles = tensors[tensor].quantized == TD_Q4_0;
    float largest = 1e-6f;
    for (size_t i = 0; i < BLOCK; i++)
        largest = fmaxf(largest, fabsf(weight(tensor, first + i)));
    float scale = largest / (nibbles ? 7.0f : 127.0f);
    long codes[BLOCK];
    for (size_t i = 0; i < BLOCK; i++)
        codes[i] = lrintf(weight(tensor, first + i) / scale);

    put(out, td_f32_to_f16(scale), 2);
    for (size_t i = 0; i < (nibbles ? BLOCK / 2 : BLOCK); i++)
        put(out, (uint64_t)(nibbles ? codes[i] + 8 + (codes[i + BLOCK / 2] + 8) * 16 : codes[i]),
            1);
}

static void make_gguf(td_buffer *out)
{
    static const char *const keys[][2] = {{"general.architecture", "demo"},
                                          {"general.name", "tensord demo, quantized"}};
    td_buffer_puts(out, "GGUF");
    put(out, 3, 4);
    put(out, TD_COUNT(tensors), 8);
    put(out, TD_COUNT(keys), 8);
    for (size_t k = 0; k < TD_COUNT(keys); k++) {
        put_string(out, keys[k][0]);
        put(out, GGUF_STRING, 4);
        put_string(out, keys[k][1]);
    }
    for (size_t t = 0, at = 0; t < TD_COUNT(tensors); t++) {
        const td_dtype_info *type = &td_dtypes[tensors[t].quantized];
        put_string(out, tensors[t].name);
        put(out, 2, 4);
        put(out, WIDTH, 8);
        put(out, tensors[t].rows, 8);
        put(out, (uint64_t)type->ggml_id, 4);
        put(out, at, 8);
        at += (size_t)tensors[t].rows * WIDTH / BLOCK * type->block_bytes; /* a multiple of 32 */
    }
    pad(out, 0, GGUF_ALIGNMENT);
    for (size_t t = 0; t < TD_COUNT(tensors); t++)
        for (size_t i = 0; i < (size_t)tensors[t].rows * WIDTH; i += BLOCK)
            put_block(out, t, i);
}

static const struct {
    const char *name;
    void (*make)(td_buffer *out);
} models[] = {{"float.safetensors", make_safetensors}, {"quantized.gguf", make_gguf}};

typedef char model_path[PATH_MAX + 32];

static td_status write_file(const char *path, const td_buffer *bytes, td_error *err)
{
    TD_TRY(td_buffer_check(bytes, err));
    FILE *file = fopen(path, "wxe");
    bool written = file && fwrite(bytes->data, 1, bytes->length, file) == bytes->length;
    if (file && fclose(file) != 0)
        written = false;
    return written ? TD_OK : td_fail_errno(err, errno, "cannot write %s", path);
}

td_status td_demo_create(td_demo *demo, td_error *err)
{
    const char *parent = getenv("TMPDIR");
    parent = parent && parent[0] ? parent : "/tmp";
    snprintf(demo->directory, sizeof demo->directory, "%s/tensord-demo-XXXXXX", parent);
    if (!mkdtemp(demo->directory)) {
        demo->directory[0] = '\0';
        return td_fail_errno(err, errno, "cannot make the demo's directory in %s (TMPDIR)", parent);
    }
    td_status status = TD_OK;
    for (size_t m = 0; m < TD_COUNT(models) && status == TD_OK; m++) {
        model_path path;
        snprintf(path, sizeof path, "%s/%s", demo->directory, models[m].name);
        td_buffer bytes = {0};
        models[m].make(&bytes);
        status = write_file(path, &bytes, err);
        td_buffer_free(&bytes);
    }
    return status;
}

void td_demo_remove(const td_demo *demo)
{
    if (!demo->directory[0])
        return;
    for (size_t m = 0; m < TD_COUNT(models); m++) {
        model_path path;
        snprintf(path, sizeof path, "%s/%s", demo->directory, models[m].name);
        unlink(path);
    }
    rmdir(demo->directory);
}

void td_demo_print_examples(const char *url, bool needs_token)
{
#define FLOAT "/models/" TD_DEMO_NAME "/float"
#define QUANTIZED "/models/" TD_DEMO_NAME "/quantized"
    static const char *const examples[][3] = {
        {"what is served", "", "/models"},
        {"one model's tensors", "", QUANTIZED "/tensors"},
        {"a corner of a tensor", "", FLOAT "/tensors/embed.weight?slice=0:2,0:4&format=json"},
        {"the same corner, dequantized", "",
         QUANTIZED "/tensors/embed.weight?slice=0:2,0:4&dtype=f32&format=json"},
        {"part 1 of 4 of the columns, as f16, for numpy.load", "-o shard.npy ",
         QUANTIZED "/tensors/layers.0.mlp.weight?shard=1/4&axis=1&dtype=f16&format=npy"},
    };
    printf("\nTry these in another terminal; Ctrl-C stops the server.\n");
    for (size_t i = 0; i < TD_COUNT(examples); i++)
        printf("\n  # %s\n  curl %s%s'%s%s'\n", examples[i][0],
               needs_token ? "-H \"Authorization: Bearer $TOKEN\" " : "", examples[i][1], url,
               examples[i][2]);
    printf("\n");
    fflush(stdout);
}
