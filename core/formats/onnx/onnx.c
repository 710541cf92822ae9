/* ONNX: one protobuf ModelProto, with no magic number. */
#include <stdio.h>
#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/onnx/graph.h"
#include "core/formats/onnx/tensor.h"
#include "core/formats/registry.h"

enum model_field {
    IR_VERSION = 1,
    PRODUCER_NAME = 2,
    PRODUCER_VERSION = 3,
    MODEL_DOMAIN = 4,
    MODEL_VERSION = 5,
    DOC_STRING = 6,
    GRAPH = 7,
    OPSET_IMPORT = 8,
    METADATA_PROPS = 14,
    FUNCTIONS = 25,
};
enum graph_field { NODE = 1, GRAPH_NAME = 2, INITIALIZER = 5 };
enum node_field { OP_TYPE = 4 };
enum tensor_field { DIMS = 1, DATA_TYPE = 2 };
enum pair_field { KEY = 1, VALUE = 2 };

enum { HIGHEST_PLAUSIBLE_IR = 40, FIRST_IR_WITH_OPSETS = 3 };

/* The model's fields that hold one number or string. */
static const struct {
    const char *key;
    td_wire wire;
} plain_fields[] = {
    [IR_VERSION] = {"ir_version", TD_WIRE_VARINT},
    [PRODUCER_NAME] = {"producer_name", TD_WIRE_BYTES},
    [PRODUCER_VERSION] = {"producer_version", TD_WIRE_BYTES},
    [MODEL_DOMAIN] = {"domain", TD_WIRE_BYTES},
    [MODEL_VERSION] = {"model_version", TD_WIRE_VARINT},
    [DOC_STRING] = {"doc_string", TD_WIRE_BYTES},
};
static const char graph_name_key[] = "graph_name", opsets_key[] = "opset_import";

static bool is_model_field(const td_field *f)
{
    if (f->number < TD_COUNT(plain_fields))
        return f->wire == plain_fields[f->number].wire;
    return f->wire == TD_WIRE_BYTES && (f->number == GRAPH || f->number == OPSET_IMPORT ||
                                        f->number == METADATA_PROPS || f->number == FUNCTIONS);
}

/* ---- Recognising a model by its first bytes ---- */

/* Reads a field from the front of the head. `shown` is the part of its payload in the head. */
static bool next_in_head(td_field *field, td_text *shown, td_text *head)
{
    if (!td_parse_field(field, *head))
        return false;
    size_t end = td_min(field->payload.end, head->length);
    *shown = (td_text){head->data + field->payload.start, end - field->payload.start};
    *head = (td_text){head->data + end, head->length - end};
    return true;
}

/* Rejects other protobuf schemas: where ONNX has text they have messages, with control bytes. */
static bool is_text(td_text text)
{
    for (size_t i = 0; i < text.length; i++)
        if ((uint8_t)text.data[i] < ' ' && !memchr("\t\n\r", text.data[i], 3))
            return false;
    return true;
}

/* Whether the bytes start as a NodeProto does: inputs, outputs and a name, then the operator. */
static bool opens_node(td_text node, bool is_cut)
{
    size_t strings = 0;
    td_field f;
    for (td_text shown; next_in_head(&f, &shown, &node); strings++) {
        if (f.number > OP_TYPE || f.wire != TD_WIRE_BYTES || !is_text(shown))
            return false;
        if (f.number == OP_TYPE)
            return strings && f.value;
    }
    return is_cut && strings;
}

static bool opens_tensor(td_text tensor)
{
    td_field f;
    for (td_text shown; next_in_head(&f, &shown, &tensor);)
        if (f.number != DIMS)
            return td_field_is(&f, DATA_TYPE, TD_WIRE_VARINT) && f.value;
    return false;
}

static bool opens_graph(td_text graph)
{
    td_field f;
    for (td_text shown; next_in_head(&f, &shown, &graph) && f.wire == TD_WIRE_BYTES;) {
        if (f.number == NODE)
            return opens_node(shown, shown.length < f.value);
        if (f.number == INITIALIZER)
            return opens_tensor(shown);
        if (f.number != GRAPH_NAME || !is_text(shown))
            return false;
    }
    return false;
}

static bool recognises(td_text head)
{
    td_field f;
    td_text shown;
    if (!next_in_head(&f, &shown, &head) || !td_field_is(&f, IR_VERSION, TD_WIRE_VARINT) ||
        f.value < 1 || f.value > HIGHEST_PLAUSIBLE_IR)
        return false;
    while (next_in_head(&f, &shown, &head) && is_model_field(&f) && f.number != IR_VERSION) {
        if (f.number == GRAPH)
            return opens_graph(shown);
        if (f.number < GRAPH && f.wire == TD_WIRE_BYTES && !is_text(shown))
            return false;
        /* After a long description, the graph lies beyond the head. */
        if (f.number == DOC_STRING && shown.length > TD_HEAD_BYTES / 2)
            return true;
    }
    return false;
}

/* ---- Tensors ---- */

static td_span whole_file(const td_cursor *in)
{
    return (td_span){0, td_cursor_size(in)};
}

static td_status search_model(td_builder *table, td_onnx_finds *finds, td_error *err)
{
    bool has_graph = false, has_opset = false;
    uint64_t ir_version = 0;
    td_span model = whole_file(finds->in);
    for (td_field f; td_next_field(&f, finds->in, &model);) {
        if (!is_model_field(&f))
            continue;
        has_graph |= f.number == GRAPH;
        has_opset |= f.number == OPSET_IMPORT;
        if (f.number == IR_VERSION)
            ir_version = f.value;
        else if (f.number == GRAPH)
            TD_TRY(td_onnx_search_graph(finds, f.payload, err));
        else if (f.number == FUNCTIONS)
            TD_TRY(td_onnx_search_function(finds, f.payload, err));
    }
    TD_TRY(td_cursor_check(finds->in, err));
    if (!has_graph)
        return td_fail(err, TD_INVALID_MODEL,
                       "the file is truncated, or is no ONNX model: its %" PRIu64
                       " bytes hold no graph; download it again",
                       model.end);
    if (!has_opset && ir_version >= FIRST_IR_WITH_OPSETS)
        td_builder_warn(table, "it names no operator set, so it may be truncated after its graph");
    td_builder_set_version(table, (uint32_t)td_min(ir_version, UINT32_MAX));
    return td_onnx_report_finds(table, finds, err);
}

static td_status read_table(td_builder *table, td_cursor *in, td_error *err)
{
    td_field first;
    if (td_cursor_size(in) > TD_MAX_VARINT_BYTES &&
        !(td_parse_field(&first, td_cursor_peek(in, TD_HEAD_BYTES)) && is_model_field(&first)))
        return td_fail(err, TD_INVALID_MODEL,
                       "this is not an ONNX file: no model starts at its first byte; wait for the "
                       "download to finish, or download it again");
    td_onnx_finds finds = {.in = in};
    td_status status = search_model(table, &finds, err);
    td_onnx_finds_free(&finds);
    return status;
}

/* ---- Metadata ---- */

static td_text text_field(td_cursor *in, td_span message, uint32_t number)
{
    return td_span_text(in, td_find_field(in, message, number, TD_WIRE_BYTES).payload);
}

static void report_field(td_meta *out, td_cursor *in, const char *key, td_field field)
{
    if (!field.number)
        return;
    td_meta_key(out, key, strlen(key));
    if (field.wire == TD_WIRE_VARINT) {
        td_meta_int(out, (int64_t)field.value);
    } else {
        td_text text = td_span_text(in, field.payload);
        td_meta_text(out, text.data, text.length);
    }
}

static void report_opsets(td_meta *out, td_cursor *in)
{
    td_meta_key(out, opsets_key, strlen(opsets_key));
    td_meta_begin_list(out);
    td_span model = whole_file(in);
    for (td_field f; td_next_field(&f, in, &model);) {
        if (!td_field_is(&f, OPSET_IMPORT, TD_WIRE_BYTES))
            continue;
        td_meta_begin_map(out);
        report_field(out, in, "domain", td_find_field(in, f.payload, KEY, TD_WIRE_BYTES));
        report_field(out, in, "version", td_find_field(in, f.payload, VALUE, TD_WIRE_VARINT));
        td_meta_end(out);
    }
    td_meta_end(out);
}

/* A property that is named like one of the model's own fields gets a prefix. */
static void report_property_key(td_meta *out, td_text key)
{
    bool is_reserved = td_text_is(key, graph_name_key) || td_text_is(key, opsets_key);
    for (size_t i = IR_VERSION; i < TD_COUNT(plain_fields); i++)
        is_reserved |= td_text_is(key, plain_fields[i].key);
    char prefixed[64];
    if (is_reserved) {
        snprintf(prefixed, sizeof prefixed, "metadata_props.%.*s", (int)key.length, key.data);
        key = td_text_of(prefixed);
    }
    td_meta_key(out, key.data, key.length);
}

static td_status read_metadata(td_meta *out, td_cursor *in, td_error *err)
{
    td_span model = whole_file(in);
    for (uint32_t i = IR_VERSION; i < TD_COUNT(plain_fields); i++)
        report_field(out, in, plain_fields[i].key,
                     td_find_field(in, model, i, plain_fields[i].wire));
    td_span graph = td_find_field(in, model, GRAPH, TD_WIRE_BYTES).payload;
    report_field(out, in, graph_name_key, td_find_field(in, graph, GRAPH_NAME, TD_WIRE_BYTES));
    report_opsets(out, in);

    for (td_field f; td_next_field(&f, in, &model);) {
        if (!td_field_is(&f, METADATA_PROPS, TD_WIRE_BYTES))
            continue;
        report_property_key(out, text_field(in, f.payload, KEY));
        td_text value = text_field(in, f.payload, VALUE);
        td_meta_text(out, value.data, value.length);
    }
    return td_cursor_check(in, err);
}

const td_format td_format_onnx = {
    .importer = {.abi = TD_PLUGIN_ABI,
                 .struct_size = sizeof(td_importer),
                 .format = "onnx",
                 .read_table = read_table,
                 .read_metadata = read_metadata,
                 .stream_open = td_onnx_stream_open,
                 .stream_read = td_onnx_stream_read,
                 .stream_close = free},
    .recognises = recognises,
    .names = (const char *const[]){"*.onnx", NULL},
};
