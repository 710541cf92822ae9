/* The file formats that hold several tensors. A container is written from lengths alone: it adds a
 * header and its outputs to a view, and reads no tensor. */
#pragma once

#include "core/view/view.h"

typedef struct td_named_output {
    td_text name;
    const td_output *output;
} td_named_output;

typedef struct td_contents {
    const td_named_output *tensors; /* checked, with distinct names, in the container's order */
    size_t count;
    struct json_t *metadata; /* an object of strings, or NULL */
} td_contents;

typedef struct td_container {
    const char *name; /* also the extension of its files */
    /* Whether the format can hold this tensor. */
    td_status (*check)(const td_named_output *tensor, td_error *err);
    int (*order)(const void *a, const void *b);
    td_status (*write)(td_view *view, const td_contents *contents, td_error *err);
} td_container;

extern const td_container td_container_safetensors, td_container_burnpack;

/* In any letter case. Absent text gives the default. */
td_status td_container_find(const td_container **container, td_text name, td_error *err);

/* For qsort. */
int td_named_output_order(const void *a, const void *b);

/* ---- For containers ---- */

/* Moves *offset past that many bytes. */
td_status td_container_advance(uint64_t *offset, uint64_t bytes, td_error *err);
td_status td_container_check_header(const td_buffer *header, td_error *err);

typedef td_status td_header_fn(td_buffer *header, const td_contents *contents, td_error *err);
td_status td_container_add_header(td_view *view, td_header_fn *make, const td_contents *contents,
                                  td_error *err);
