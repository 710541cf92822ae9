#include "core/array/context.h"

typedef struct planning {
    const td_context *context;
    const td_plan_kind *kind;
    const void *what;
} planning;

/* The plans that this one is made from are not admitted again. Its estimate covers them, and a
 * thread that waited for admission here would hold up every other that wants this plan. */
static td_status make_plan(void *plan, td_arena *arena, void *argument, td_error *err)
{
    const planning *p = argument;
    td_context inner = {p->context->engine, arena, p->context->cancel, NULL};
    TD_TRY(p->kind->make(memset(plan, 0, p->kind->size), &inner, p->what, err));
    return td_arena_check(arena, err);
}

td_status td_plan_get(const void **plan, const td_context *context, const td_plan_kind *kind,
                      const void *what, td_error *err)
{
    td_cache *plans = context->engine->plans;
    td_cache_key key;
    td_hash hash = td_hash_begin();
    td_hash_u64(&hash, (uintptr_t)kind);
    kind->hash(&hash, what);
    TD_TRY(td_hash_end(key.digest, &hash, err));
    TD_TRY(td_cache_get(plan, plans, &key, NULL, context->arena, &context->cancel, err));
    if (*plan)
        return TD_OK;

    uint64_t memory = kind->memory(what);
    TD_TRY(td_context_admit(context, false, memory, err));
    td_cache_maker maker = {make_plan, &(planning){context, kind, what}, kind->size, memory / 2,
                            false};
    return td_cache_get(plan, plans, &key, &maker, context->arena, &context->cancel, err);
}
