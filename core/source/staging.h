/* A bounded cache of tensors whose bytes must be decoded before they can be read at random. The
 * least recently used go first. */
#pragma once

#include "core/formats/table.h"

typedef struct td_staging td_staging;
typedef struct td_staged td_staged;

td_status td_staging_new(td_staging **staging, uint64_t capacity, td_error *err);
void td_staging_free(td_staging *staging);

typedef struct td_staging_usage {
    uint64_t bytes, capacity;
} td_staging_usage;

td_staging_usage td_staging_usage_of(td_staging *staging);

typedef td_status td_stage_fn(void *context, uint8_t *dst, td_error *err);

/* Finds the tensor's storage, or has `stage` decode all of it. Those who ask meanwhile wait for
 * that one decoding. *staged is NULL when there is no room, and the caller then streams. */
td_status td_staging_acquire(td_staged **staged, td_staging *staging, const td_tensor *tensor,
                             const td_file *file, td_stage_fn *stage, void *context, td_error *err);
void td_staging_release(td_staging *staging, td_staged *staged);
const uint8_t *td_staged_bytes(const td_staged *staged);
