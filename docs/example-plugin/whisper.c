/* An importer plugin for whisper.cpp's models (ggml-base.bin and its kin), which predate GGUF:
 *
 *   magic, 11 hyperparameters, the mel filters, the vocabulary,
 *   then to the end: rank, name length, type, sizes (innermost first), name, data
 *
 * Every number is 32 bits wide and little-endian, and nothing is aligned. */
#include <string.h>

#include <tensord_plugin.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

enum { MAGIC = 0x67676d6c, MOST_RANK = 4, LONGEST_NAME = 256, MOST_TOKENS = 1 << 20 };
enum { MELS = 9, FILE_TYPE = 10, QUANTIZATION_VERSION = 2 };

static const char *const hyperparameters[] = {
    "n_vocab",      "n_audio_ctx", "n_audio_state", "n_audio_head", "n_audio_layer", "n_text_ctx",
    "n_text_state", "n_text_head", "n_text_layer",  "n_mels",       "ftype"};

/* By ggml's type id. A tensor's length is stored nowhere, so the sizes are needed to step over it.
 */
static const struct {
    const char *name;
    uint32_t elements, bytes;
} types[] = {
    [0] = {"F32", 1, 4},       [1] = {"F16", 1, 2},       [2] = {"Q4_0", 32, 18},
    [3] = {"Q4_1", 32, 20},    [6] = {"Q5_0", 32, 22},    [7] = {"Q5_1", 32, 24},
    [8] = {"Q8_0", 32, 34},    [10] = {"Q2_K", 256, 84},  [11] = {"Q3_K", 256, 110},
    [12] = {"Q4_K", 256, 144}, [13] = {"Q5_K", 256, 176}, [14] = {"Q6_K", 256, 210},
};

/* Reports the tensor whose data is at the cursor, and steps over it. */
static td_status add(td_builder *table, td_cursor *in, td_tensor_spec *tensor, uint32_t type,
                     td_error *err)
{
    if (type >= COUNT(types) || !types[type].name)
        return td_fail(err, TD_UNSUPPORTED_DTYPE, "ggml type %u is unknown; update the plugin",
                       type);
    uint64_t elements = 1;
    for (size_t axis = 0; axis < tensor->rank; axis++)
        elements *= tensor->shape[axis]; /* tensord refuses a shape that overflows */

    tensor->struct_size = sizeof *tensor;
    tensor->dtype = types[type].name;
    tensor->offset = td_tell(in);
    tensor->bytes = elements / types[type].elements * types[type].bytes;
    TD_TRY(td_builder_add(table, tensor, err));
    td_skip(in, tensor->bytes);
    return td_cursor_check(in, err);
}

static td_status read_tensor(td_builder *table, td_cursor *in, uint32_t file_type, td_error *err)
{
    char name[LONGEST_NAME];
    uint64_t shape[MOST_RANK];
    td_tensor_spec tensor = {.name = name, .shape = shape};
    tensor.rank = td_take_u32(in);
    tensor.name_length = td_take_u32(in);
    uint32_t type = td_take_u32(in);
    if (tensor.rank > MOST_RANK || tensor.name_length > LONGEST_NAME)
        return td_fail(err, TD_INVALID_MODEL, "a tensor's header is corrupt; download it again");
    /* The thousands of the file type say which generation of block layouts it has. */
    if (type > 1 && file_type / 1000 != QUANTIZATION_VERSION)
        return td_fail(err, TD_UNSUPPORTED_DTYPE,
                       "its blocks have an old layout; quantize it again");
    for (size_t axis = tensor.rank; axis-- > 0;)
        shape[axis] = td_take_u32(in);
    td_take_into(in, name, tensor.name_length);
    return add(table, in, &tensor, type, err);
}

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    uint32_t magic = td_take_u32(in), values[COUNT(hyperparameters)];
    for (size_t i = 0; i < COUNT(values); i++)
        values[i] = td_take_u32(in);
    uint64_t shape[2];
    shape[0] = td_take_u32(in);
    shape[1] = td_take_u32(in);
    /* Other programs' old models have the same magic, but do not repeat the number of mels here. */
    if (magic != MAGIC || shape[0] != values[MELS])
        return td_fail(err, TD_INVALID_MODEL,
                       "this ggml file is not whisper.cpp's; convert it to GGUF");
    td_tensor_spec filters = {.name = "mel_filters", .rank = 2, .shape = shape};
    filters.name_length = strlen(filters.name);
    TD_TRY(add(table, in, &filters, 0, err));

    uint32_t tokens = td_take_u32(in);
    if (tokens > MOST_TOKENS)
        return td_fail(err, TD_INVALID_MODEL, "its vocabulary is corrupt; download it again");
    while (tokens-- > 0)
        td_skip(in, td_take_u32(in));

    while (td_remaining(in) > 0)
        TD_TRY(read_tensor(table, in, values[FILE_TYPE], err));
    return td_cursor_check(in, err);
}

static td_status read_metadata(td_meta *out, td_cursor *in, td_error *err)
{
    td_meta_key(out, "architecture", strlen("architecture"));
    td_meta_text(out, "whisper", strlen("whisper"));
    td_skip(in, sizeof(uint32_t));
    for (size_t i = 0; i < COUNT(hyperparameters); i++) {
        td_meta_key(out, hyperparameters[i], strlen(hyperparameters[i]));
        td_meta_uint(out, td_take_u32(in));
    }
    return td_cursor_check(in, err);
}

const td_importer td_plugin = {.abi = TD_PLUGIN_ABI,
                               .struct_size = sizeof(td_importer),
                               .format = "whisper",
                               .read_table = read_table,
                               .read_metadata = read_metadata};
