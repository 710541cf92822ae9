/* Two small models for `serve --demo`: generated weights as F32 safetensors, and the same weights
 * quantized in a GGUF. */
#pragma once

#include <limits.h>
#include <stdbool.h>

#include "core/base/error.h"

#define TD_DEMO_NAME "demo"

typedef struct td_demo {
    char directory[PATH_MAX]; /* temporary; "" until it is made */
} td_demo;

td_status td_demo_create(td_demo *demo, td_error *err);
void td_demo_remove(const td_demo *demo);
void td_demo_print_examples(const char *url, bool needs_token);
