/* Finds and names the tensors of a model's graphs, subgraphs and functions. */
#pragma once

#include "core/base/arena.h"
#include "core/formats/onnx/protobuf.h"

/* Starts zeroed but for `in`. */
typedef struct td_onnx_finds {
    td_cursor *in;
    td_arena arena;
    td_buffer tensors;
    td_buffer quantized; /* td_text: the names of quantized inputs */
    td_buffer moves;     /* of numbers from one name to another, unchanged */
    size_t unnamed, scopes;
} td_onnx_finds;

td_status td_onnx_search_graph(td_onnx_finds *finds, td_span graph, td_error *err);
td_status td_onnx_search_function(td_onnx_finds *finds, td_span function, td_error *err);
/* Names the tensors and adds them to the table. Call it once all have been found. */
td_status td_onnx_report_finds(td_builder *table, td_onnx_finds *finds, td_error *err);
void td_onnx_finds_free(td_onnx_finds *finds);
