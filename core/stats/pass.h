/* One pass over a selection's values as F64, or over its stored bytes, on the pool.
 *
 * The values are cut into spans, which are the pool's tasks, and spans into tiles. Both cuts follow
 * from the selection alone and spans are merged in order, so a result does not depend on which
 * thread ran what. */
#pragma once

#include "core/view/output.h"
#include "kernels/reduce/reduce.h"

enum {
    TD_TILE_VALUES = 2048,
    /* How many tensors to hand over at a time: enough to keep every worker busy. */
    TD_BATCH_TENSORS = 256,
};

/* Long work that is done for one request or command. Its callbacks may be called on any thread. */
typedef struct td_work {
    const td_engine *engine;
    td_cancel cancel;
    uint64_t began_ms;
    /* Called with cancel.caller and the approximate stored size of each chunk; or NULL. */
    void (*progress)(void *caller, uint64_t bytes);
} td_work;

/* Runs task(context, i) for every i below count, in any order and thread. After a failure no more
 * are begun. A task may run tasks of its own. */
typedef td_status td_task_fn(void *context, size_t index, td_error *err);
td_status td_run_tasks(const td_work *work, td_task_fn *task, void *context, size_t count,
                       td_error *err);

/* Whether an error is the tensor's own, so that work on the others can go on. */
static inline bool td_is_tensor_error(td_status status)
{
    return status == TD_UNSUPPORTED_DTYPE || status == TD_NEEDS_SCALES ||
           status == TD_INVALID_MODEL;
}

/* A selection of a tensor. */
typedef struct td_subject {
    td_entry entry;
    td_selection selection;
} td_subject;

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

/* About the most memory that one thread takes to read the subject. */
uint64_t td_pass_memory(const td_work *work, const td_subject *subject);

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

/* On entry, `result` must hold the result for an empty selection. */
td_status td_pass_run(void *result, const td_work *work, const td_pass *pass, td_error *err);

/* Reads the stored bytes in order, into the hash unless that is NULL. */
td_status td_pass_stored(td_hash *hash, const td_work *work, const td_subject *subject,
                         td_error *err);
/* Reads what the file holds of a tensor whose type is unknown. */
td_status td_pass_unknown(const td_work *work, const td_entry *entry, td_error *err);

/* The power of two by which values up to this magnitude can be squared, summed, and the sums
 * multiplied. It is 1 for anything that F32 can hold. */
double td_safe_scale(double largest);
