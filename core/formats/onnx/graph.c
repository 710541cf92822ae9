#include "core/formats/onnx/graph.h"

#include <stdlib.h>

#include "core/base/util.h"
#include "core/formats/limits.h"
#include "core/formats/onnx/tensor.h"

enum graph_field { GRAPH_NODE = 1, GRAPH_INITIALIZER = 5, GRAPH_SPARSE_INITIALIZER = 15 };
enum function_field {
    FUNCTION_NAME = 1,
    FUNCTION_NODE = 7,
    FUNCTION_DOMAIN = 10,
    FUNCTION_OVERLOAD = 13,
};
enum node_field {
    NODE_INPUT = 1,
    NODE_OUTPUT = 2,
    NODE_OP_TYPE = 4,
    NODE_ATTRIBUTE = 5,
    NODE_DOMAIN = 7,
};
enum attribute_field {
    ATTRIBUTE_NAME = 1,
    ATTRIBUTE_TENSOR = 5,
    ATTRIBUTE_GRAPH = 6,
    ATTRIBUTE_GRAPHS = 11,
    ATTRIBUTE_REFERENCE = 21,
    ATTRIBUTE_SPARSE_TENSOR = 22,
};

enum { MAX_SCOPES = 1000 * 1000 };

/* A tensor is known to be quantized only by the operator that uses it. For each operator of ONNX
 * and ONNX Runtime, a bit is set for each input that needs a scale. */
#define INPUT(index) (1u << (index))
static const struct {
    const char *op_type;
    unsigned inputs;
} quantized_ops[] = {
    {"ConvInteger", INPUT(0) | INPUT(1)},
    {"DequantizeLinear", INPUT(0)},
    {"DynamicQuantizeLSTM", INPUT(1) | INPUT(2)},
    {"DynamicQuantizeMatMul", INPUT(1)},
    {"GatherBlockQuantized", INPUT(0)},
    {"MatMulBnb4", INPUT(1)},
    {"MatMulInteger", INPUT(0) | INPUT(1)},
    {"MatMulIntegerToFloat", INPUT(0) | INPUT(1)},
    {"MatMulNBits", INPUT(1)},
    {"QAttention", INPUT(1)},
    {"QGemm", INPUT(0) | INPUT(3) | INPUT(6)},
    {"QLinearAdd", INPUT(0) | INPUT(3)},
    {"QLinearConv", INPUT(0) | INPUT(3) | INPUT(8)},
    {"QLinearMatMul", INPUT(0) | INPUT(3)},
    {"QLinearMul", INPUT(0) | INPUT(3)},
};

/* Operators that copy values from their first input to their output, unchanged. */
static const char *const moving_ops[] = {"Gather",  "Identity",  "Reshape",  "Slice",
                                         "Squeeze", "Transpose", "Unsqueeze"};

typedef struct move {
    td_text to, from; /* `to` is first, for text_order */
} move;

/* A subgraph or a function; NULL is the top graph. Its label is read only if a name needs it. */
typedef struct scope {
    const struct scope *parent;
    td_span label[3];
    uint64_t position; /* from 1, in an attribute that is a list of graphs */
    unsigned depth;
} scope;

typedef struct found_tensor {
    td_tensor_spec spec;
    const scope *scope;
} found_tensor;

typedef struct node {
    td_span output, op_type, domain;
} node;

static td_text name_of(const found_tensor *tensor)
{
    return (td_text){tensor->spec.name, tensor->spec.name_length};
}

static td_status keep(td_onnx_finds *finds, const td_tensor_spec *spec, const scope *where,
                      td_error *err)
{
    if (TD_ITEM_COUNT(&finds->tensors, found_tensor) + finds->unnamed == TD_MAX_TENSORS)
        return td_fail_limit(err, "tensors in a file", TD_MAX_TENSORS);
    if (spec->name_length)
        td_buffer_append(&finds->tensors, &(found_tensor){*spec, where}, sizeof(found_tensor));
    else
        finds->unnamed++;
    return td_buffer_check(&finds->tensors, err);
}

static td_status read_constant(td_onnx_finds *finds, const node *n, td_span attribute,
                               const scope *where, td_error *err)
{
    td_tensor_spec spec = {0};
    td_span rest = attribute;
    for (td_field f; td_next_field(&f, finds->in, &rest);) {
        /* In a function, the value may be left to the caller. */
        if (td_field_is(&f, ATTRIBUTE_REFERENCE, TD_WIRE_BYTES) && f.value)
            return TD_OK;
        bool dense = td_field_is(&f, ATTRIBUTE_TENSOR, TD_WIRE_BYTES);
        if (!dense && !td_field_is(&f, ATTRIBUTE_SPARSE_TENSOR, TD_WIRE_BYTES))
            continue;
        if (spec.dtype)
            return td_fail(err, TD_INVALID_MODEL, "a Constant node has two values" TD_CORRUPT);
        TD_TRY(dense ? td_onnx_read_tensor(&spec, finds->in, f.payload, &finds->arena, err)
                     : td_onnx_read_sparse(&spec, finds->in, f.payload, &finds->arena, err));
    }
    if (!spec.dtype)
        TD_TRY(td_onnx_read_literal(&spec, finds->in, attribute, &finds->arena, err));
    if (!spec.dtype)
        return TD_OK;
    td_text name = {0};
    TD_TRY(td_onnx_keep_name(&name, finds->in, n->output, &finds->arena, err));
    spec.name = name.data;
    spec.name_length = name.length;
    return keep(finds, &spec, where, err);
}

static td_status keep_scope(const scope **kept, td_onnx_finds *finds, const scope *made,
                            td_error *err)
{
    if (finds->scopes++ == MAX_SCOPES)
        return td_fail_limit(err, "subgraphs and functions", MAX_SCOPES);
    *kept = td_arena_copy(&finds->arena, made, sizeof *made);
    return td_arena_check(&finds->arena, err);
}

static td_status search_graph(td_onnx_finds *finds, td_span graph, const scope *where,
                              td_error *err);

static td_status search_attribute(td_onnx_finds *finds, const node *n, td_span attribute,
                                  const scope *where, td_error *err)
{
    scope inner = {.parent = where, .label = {n->output}, .depth = where ? where->depth + 1 : 1};
    bool labelled = false;
    td_span rest = attribute;
    for (td_field f; td_next_field(&f, finds->in, &rest);) {
        bool in_list = td_field_is(&f, ATTRIBUTE_GRAPHS, TD_WIRE_BYTES);
        if (!in_list && !td_field_is(&f, ATTRIBUTE_GRAPH, TD_WIRE_BYTES))
            continue;
        if (inner.depth > TD_MAX_NESTING)
            return td_fail_limit(err, "levels of nesting", TD_MAX_NESTING);
        if (!labelled)
            inner.label[1] =
                td_find_field(finds->in, attribute, ATTRIBUTE_NAME, TD_WIRE_BYTES).payload;
        labelled = true;
        inner.position += in_list;
        const scope *kept = NULL;
        TD_TRY(keep_scope(&kept, finds, &inner, err));
        TD_TRY(search_graph(finds, f.payload, kept, err));
    }
    return TD_OK;
}

static td_status note_quantized_inputs(td_onnx_finds *finds, const node *n, td_span message,
                                       td_error *err)
{
    unsigned inputs = 0;
    td_text op_type = td_span_text(finds->in, n->op_type);
    for (size_t i = 0; i < TD_COUNT(quantized_ops); i++)
        if (td_text_is(op_type, quantized_ops[i].op_type))
            inputs = quantized_ops[i].inputs;

    for (td_field f; inputs && td_next_field(&f, finds->in, &message);) {
        if (!td_field_is(&f, NODE_INPUT, TD_WIRE_BYTES))
            continue;
        if (inputs & 1 && f.value <= TD_MAX_NAME_BYTES) {
            td_text name = {0};
            TD_TRY(td_onnx_keep_name(&name, finds->in, f.payload, &finds->arena, err));
            td_buffer_append(&finds->quantized, &name, sizeof name);
        }
        inputs >>= 1;
    }
    return td_buffer_check(&finds->quantized, err);
}

static td_status note_move(td_onnx_finds *finds, const node *n, td_span message, td_error *err)
{
    bool moves = false;
    td_text op_type = td_span_text(finds->in, n->op_type);
    for (size_t i = 0; i < TD_COUNT(moving_ops); i++)
        moves |= td_text_is(op_type, moving_ops[i]);

    for (td_field f; moves && td_next_field(&f, finds->in, &message);) {
        if (!td_field_is(&f, NODE_INPUT, TD_WIRE_BYTES))
            continue;
        if (f.value > TD_MAX_NAME_BYTES || td_span_length(n->output) > TD_MAX_NAME_BYTES)
            break;
        move m = {0};
        TD_TRY(td_onnx_keep_name(&m.from, finds->in, f.payload, &finds->arena, err));
        TD_TRY(td_onnx_keep_name(&m.to, finds->in, n->output, &finds->arena, err));
        td_buffer_append(&finds->moves, &m, sizeof m);
        break;
    }
    return td_buffer_check(&finds->moves, err);
}

static node read_node(td_cursor *in, td_span message)
{
    node n = {0};
    for (td_field f; td_next_field(&f, in, &message);) {
        if (td_field_is(&f, NODE_OUTPUT, TD_WIRE_BYTES) && !td_span_length(n.output))
            n.output = f.payload;
        else if (td_field_is(&f, NODE_OP_TYPE, TD_WIRE_BYTES))
            n.op_type = f.payload;
        else if (td_field_is(&f, NODE_DOMAIN, TD_WIRE_BYTES))
            n.domain = f.payload;
    }
    return n;
}

static td_status search_node(td_onnx_finds *finds, td_span message, const scope *where,
                             td_error *err)
{
    td_cursor *in = finds->in;
    node n = read_node(in, message);
    bool is_constant = td_span_is(in, n.op_type, "Constant") &&
                       (!td_span_length(n.domain) || td_span_is(in, n.domain, "ai.onnx"));
    TD_TRY(note_quantized_inputs(finds, &n, message, err));
    TD_TRY(note_move(finds, &n, message, err));
    for (td_field f; td_next_field(&f, in, &message);)
        if (td_field_is(&f, NODE_ATTRIBUTE, TD_WIRE_BYTES))
            TD_TRY(is_constant ? read_constant(finds, &n, f.payload, where, err)
                               : search_attribute(finds, &n, f.payload, where, err));
    return TD_OK;
}

static td_status read_initializer(td_onnx_finds *finds, const td_field *field, const scope *where,
                                  td_error *err)
{
    td_tensor_spec spec = {0};
    TD_TRY(field->number == GRAPH_INITIALIZER
               ? td_onnx_read_tensor(&spec, finds->in, field->payload, &finds->arena, err)
               : td_onnx_read_sparse(&spec, finds->in, field->payload, &finds->arena, err));
    return keep(finds, &spec, where, err);
}

static td_status search_graph(td_onnx_finds *finds, td_span graph, const scope *where,
                              td_error *err)
{
    for (td_field f; td_next_field(&f, finds->in, &graph);) {
        if (td_field_is(&f, GRAPH_NODE, TD_WIRE_BYTES))
            TD_TRY(search_node(finds, f.payload, where, err));
        else if (td_field_is(&f, GRAPH_INITIALIZER, TD_WIRE_BYTES) ||
                 td_field_is(&f, GRAPH_SPARSE_INITIALIZER, TD_WIRE_BYTES))
            TD_TRY(read_initializer(finds, &f, where, err));
    }
    return td_cursor_check(finds->in, err);
}

td_status td_onnx_search_graph(td_onnx_finds *finds, td_span graph, td_error *err)
{
    return search_graph(finds, graph, NULL, err);
}

td_status td_onnx_search_function(td_onnx_finds *finds, td_span function, td_error *err)
{
    static const uint32_t labels[] = {FUNCTION_DOMAIN, FUNCTION_NAME, FUNCTION_OVERLOAD};
    scope made = {0};
    for (size_t i = 0; i < TD_COUNT(labels); i++)
        made.label[i] = td_find_field(finds->in, function, labels[i], TD_WIRE_BYTES).payload;
    const scope *kept = NULL;
    TD_TRY(keep_scope(&kept, finds, &made, err));
    for (td_field f; td_next_field(&f, finds->in, &function);)
        if (td_field_is(&f, FUNCTION_NODE, TD_WIRE_BYTES))
            TD_TRY(search_node(finds, f.payload, kept, err));
    return td_cursor_check(finds->in, err);
}

/* ---- Names ---- */

static int text_order(const void *a, const void *b)
{
    return td_text_compare(*(const td_text *)a, *(const td_text *)b);
}

static int name_order(const void *a, const void *b)
{
    return td_text_compare(name_of(a), name_of(b));
}

/* Stops once the path is too long for a name, which the builder then refuses. */
static void append_path(td_buffer *path, td_cursor *in, const scope *where)
{
    if (!where)
        return;
    append_path(path, in, where->parent);
    for (size_t i = 0; i < TD_COUNT(where->label) && path->length <= TD_MAX_NAME_BYTES; i++) {
        td_text label = td_span_text(in, where->label[i]);
        td_buffer_append(path, label.data, label.length);
        td_buffer_puts(path, label.length ? "/" : "");
    }
    if (where->position)
        td_buffer_printf(path, "%" PRIu64 "/", where->position - 1);
}

/* A tensor that reaches a quantized input through moving_ops is quantized too. Each move is
 * followed once. */
static td_status trace_quantized(td_onnx_finds *finds, td_error *err)
{
    size_t count = TD_ITEM_COUNT(&finds->moves, move);
    td_buffer_sort(&finds->moves, sizeof(move), text_order);
    for (size_t i = 0; count && i < TD_ITEM_COUNT(&finds->quantized, td_text); i++) {
        move *m = bsearch(&TD_ITEMS(&finds->quantized, td_text)[i], finds->moves.data, count,
                          sizeof *m, text_order);
        if (!m || !m->from.data)
            continue;
        td_buffer_append(&finds->quantized, &m->from, sizeof m->from);
        m->from.data = NULL;
    }
    return td_buffer_check(&finds->quantized, err);
}

static bool is_quantized(const td_onnx_finds *finds, td_text name)
{
    size_t count = TD_ITEM_COUNT(&finds->quantized, td_text);
    return count && bsearch(&name, finds->quantized.data, count, sizeof name, text_order);
}

static td_status report_tensors(td_builder *table, td_onnx_finds *finds, td_buffer *path,
                                td_error *err)
{
    const found_tensor *tensors = TD_ITEMS(&finds->tensors, found_tensor);
    size_t count = TD_ITEM_COUNT(&finds->tensors, found_tensor);
    for (size_t i = 0; i < count; i++) {
        const found_tensor *t = &tensors[i];
        bool shared = (i > 0 && !name_order(t - 1, t)) || (i + 1 < count && !name_order(t, t + 1));
        td_buffer_truncate(path, 0);
        append_path(path, finds->in, shared ? t->scope : NULL);
        td_buffer_append(path, t->spec.name, t->spec.name_length);
        TD_TRY(td_buffer_check(path, err));

        td_tensor_spec spec = t->spec;
        spec.name = path->data;
        spec.name_length = path->length;
        if (is_quantized(finds, name_of(t)))
            spec.flags |= TD_TENSOR_NEEDS_SCALES;
        TD_TRY(td_builder_add(table, &spec, err));
    }
    return TD_OK;
}

td_status td_onnx_report_finds(td_builder *table, td_onnx_finds *finds, td_error *err)
{
    if (finds->unnamed)
        td_builder_warn(table, "the list leaves out %zu tensor%s with no name", finds->unnamed,
                        td_plural(finds->unnamed));
    td_buffer_sort(&finds->tensors, sizeof(found_tensor), name_order);
    TD_TRY(trace_quantized(finds, err));
    td_buffer_sort(&finds->quantized, sizeof(td_text), text_order);
    td_buffer path = {0};
    td_status status = report_tensors(table, finds, &path, err);
    td_buffer_free(&path);
    return status;
}

void td_onnx_finds_free(td_onnx_finds *finds)
{
    td_arena_free(&finds->arena);
    td_buffer_free(&finds->tensors);
    td_buffer_free(&finds->quantized);
    td_buffer_free(&finds->moves);
}
