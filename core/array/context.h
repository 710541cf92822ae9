/* What planning and reading need from whoever asked for them: a request or a command. */
#pragma once

#include "core/base/cache.h"
#include "core/pool/pool.h"

/* Work that takes no more memory than this, or a response no longer, needs no admission. */
enum { TD_SMALL_BYTES = 64 * 1024 };

/* What all requests share. */
typedef struct td_engine {
    td_pool *pool;
    td_cache *staging; /* tensors that had to be inflated */
    td_cache *plans;   /* tensor sets, exports, metadata and Hub listings */
    td_cache *results; /* of stats and diff */
} td_engine;

typedef struct td_context {
    const td_engine *engine;
    td_arena *arena; /* owns what is planned, and holds the kept plans that it uses */
    td_cancel cancel;
    /* Waits until cancel.caller may use this much more memory and, given `computes`, the pool.
     * NULL: there are no limits. */
    td_status (*admit)(void *caller, bool computes, uint64_t bytes, td_error *err);
} td_context;

static inline td_status td_context_admit(const td_context *context, bool computes, uint64_t bytes,
                                         td_error *err)
{
    return context->admit ? context->admit(context->cancel.caller, computes, bytes, err) : TD_OK;
}

/* How to make one kind of plan from `what`, its description. */
typedef struct td_plan_kind {
    size_t size;
    /* Hashes all that decides the plan. A pointer will do for anything that the plan holds. */
    void (*hash)(td_hash *hash, const void *what);
    /* About the most memory that `make` takes, the plan included. */
    uint64_t (*memory)(const void *what);
    /* Fills in the zeroed plan. The context's arena is the plan's own. */
    td_status (*make)(void *plan, const td_context *context, const void *what, td_error *err);
} td_plan_kind;

/* The kept plan. If there is none, the caller is admitted for the work and then makes it. */
td_status td_plan_get(const void **plan, const td_context *context, const td_plan_kind *kind,
                      const void *what, td_error *err);
