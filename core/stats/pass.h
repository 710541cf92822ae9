/* One pass over a selection's values as F64, or over its stored bytes, read through views.
 *
 * The values are cut into spans, which are the pool's tasks, and spans into tiles. Both cuts follow
 * from the selection alone and spans are merged in order, so a result does not depend on who ran
 * what. */
#pragma once

#include "core/stats/work.h"
#include "kernels/reduce/reduce.h"

enum { TD_TILE_VALUES = 2048 };

/* A selection of a tensor. */
typedef struct td_subject {
    td_model *model;
    const td_tensor *tensor;
    td_selector selector;
} td_subject;

static inline bool td_same_shape(const td_tensor *a, const td_tensor *b)
{
    return a->ndim == b->ndim &&
           (!a->ndim || memcmp(a->shape, b->shape, a->ndim * sizeof *a->shape) == 0);
}

/* What planning tells of a subject, with no data read. */
typedef struct td_outline {
    uint64_t elements, shape[TD_MAX_RANK];
    size_t ndim;
    bool is_real; /* its values could be other than finite */
    td_cache_key key;
} td_outline;

/* For its values or, given `stored`, its stored bytes. Fails if those cannot be had. */
td_status td_outline_of(td_outline *outline, const td_work *work, const td_subject *subject,
                        bool stored, td_error *err);

typedef struct td_values {
    const td_reducers *reducers;
    double *of[2]; /* for each subject; they may be overwritten */
    uint64_t first;
    size_t count; /* at most TD_TILE_VALUES */
} td_values;

typedef struct td_pass {
    const td_subject *subjects; /* of one shape */
    size_t subject_count;
    uint64_t elements;
    size_t result_size;
    void (*add_tile)(void *result, const td_values *tile, const void *context);
    void (*add_span)(void *result, const void *later);
    const void *context;
} td_pass;

/* `result` comes in as the result for no values. */
td_status td_pass_run(void *result, const td_work *work, const td_pass *pass, td_error *err);

/* Reads the stored bytes in order, into the hash unless that is NULL. */
td_status td_pass_stored(td_hash *hash, const td_work *work, const td_subject *subject,
                         td_error *err);
/* Reads what the file holds of a tensor whose type is unknown. */
td_status td_pass_unknown(const td_work *work, const td_subject *subject, td_error *err);

/* The power of two by which values up to this magnitude can be squared, summed, and the sums
 * multiplied. It is 1 for anything that F32 can hold. */
double td_safe_scale(double largest);
