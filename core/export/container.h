/* The file formats that hold several tensors. A container is written from lengths alone: it adds a
 * header and its outputs to a view, and reads no tensor. */
#pragma once

#include "core/view/output.h"
#include "core/view/view.h"

typedef struct td_contents {
    td_output *outputs; /* checked, and with distinct names */
    size_t count;
    json_t *metadata; /* an object of strings, or NULL */
} td_contents;

typedef struct td_container {
    const char *name; /* also the extension of its files */
    /* Whether the format can hold this tensor. */
    td_status (*check)(const td_output *output, td_error *err);
    int (*order)(const void *a, const void *b); /* of outputs in the file */
    td_status (*make_header)(td_buffer *header, const td_contents *contents, td_error *err);
    size_t alignment; /* of each tensor, with zeros before it */
} td_container;

extern const td_container td_container_safetensors, td_container_burnpack;

/* In any letter case. Absent text gives the default. */
td_status td_container_find(const td_container **container, td_text name, td_error *err);
/* Sorts the outputs, and adds the file to an empty view. */
td_status td_container_write(td_view *view, const td_container *container,
                             const td_contents *contents, td_error *err);
/* About the most memory that planning an output and writing it into a container take. */
uint64_t td_container_memory(td_text name);

/* ---- For formats ---- */

/* By name, for qsort. */
int td_output_order(const void *a, const void *b);
/* Moves *offset past that many bytes. */
td_status td_container_advance(uint64_t *offset, uint64_t bytes, td_error *err);
td_status td_container_check_header(const td_buffer *header, td_error *err);
/* Says that the format cannot hold the output's type, and what would help. */
td_status td_fail_format(const char *format, const td_output *output, td_error *err);
