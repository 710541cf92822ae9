#include "core/export/rank.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <strings.h>

static td_status parse_shard(td_shard *shard, td_text text, td_error *err)
{
    if (!td_parse_fraction(shard, text))
        return td_fail(err, TD_INVALID_PARAMETER,
                       "shard: '%.*s' is not RANK/RANKS with RANKS above 0, such as shard=3/8",
                       TD_SHOW(text));
    if (shard->part >= shard->parts)
        return td_fail(err, TD_OUT_OF_BOUNDS,
                       "shard %" PRIu64 " is out of bounds; ranks count from 0 to %" PRIu64,
                       shard->part, shard->parts - 1);
    return TD_OK;
}

static td_status parse_split(td_split *split, const char *text, td_arena *arena, td_error *err)
{
    const char *colon = strrchr(text, ':'); /* names may have colons too */
    td_cut *cut = &split->cut;
    cut->is_cut = colon && strcasecmp(colon + 1, "none") != 0;
    if (!colon || colon == text ||
        (cut->is_cut && !td_parse_i64(&cut->axis, td_text_of(colon + 1))))
        return td_fail(err, TD_INVALID_PARAMETER,
                       "split: '%.200s' is not GLOB:AXIS, such as *.o_proj.weight:1 or "
                       "lm_head.*:none",
                       text);
    split->glob = td_arena_text(arena, text, (size_t)(colon - text));
    return td_arena_check(arena, err);
}

td_status td_rank_parse(td_rank *rank, td_text shard, td_text plan, const char *const *splits,
                        size_t split_count, td_arena *arena, td_error *err)
{
    *rank = (td_rank){.splits = td_arena_alloc(arena, split_count * sizeof(td_split)),
                      .split_count = split_count,
                      .follows_llama = plan.data != NULL};
    TD_TRY(td_arena_check(arena, err));
    if (plan.data && strcasecmp(plan.data, "llama") != 0)
        return td_fail(
            err, TD_INVALID_PARAMETER,
            "plan: '%.*s' is unknown; give llama, or rules of your own with split=", TD_SHOW(plan));
    for (size_t i = 0; i < split_count; i++)
        TD_TRY(parse_split(&rank->splits[i], splits[i], arena, err));

    bool has_rule = plan.data || split_count;
    if (has_rule && !shard.data)
        return td_fail(err, TD_INVALID_PARAMETER, "plan and split need shard, as in shard=3/8");
    if (!has_rule && shard.data)
        return td_fail(err, TD_INVALID_PARAMETER,
                       "shard needs a rule for cutting; add plan=llama or split=GLOB:AXIS");
    return shard.data ? parse_shard(&rank->shard, shard, err) : TD_OK;
}

void td_rank_hash(td_hash *hash, const td_rank *rank)
{
    td_hash_bytes(hash, &rank->shard, sizeof rank->shard);
    td_hash_u64(hash, rank->follows_llama);
    for (const td_split *s = rank->splits; s < rank->splits + rank->split_count; s++) {
        td_hash_field(hash, s->glob, strlen(s->glob));
        td_hash_u64(hash, s->cut.is_cut);
        td_hash_u64(hash, (uint64_t)s->cut.axis);
    }
}

const td_split *td_rank_find_split(const td_rank *rank, td_text name)
{
    for (size_t i = 0; i < rank->split_count; i++)
        if (fnmatch(rank->splits[i].glob, name.data, 0) == 0)
            return &rank->splits[i];
    return NULL;
}
