#include "core/model/model.h"

#include <stdlib.h>

#include "core/base/nearest.h"
#include "core/base/util.h"
#include "core/formats/meta.h"

void td_member_hash(td_hash *hash, const td_member *member, bool portable)
{
    const td_stamp *stamp = &member->file.stamp;
    td_hash_field(hash, member->file.name, strlen(member->file.name));
    if (member->table)
        td_hash_bytes(hash, member->table->header_digest, TD_HASH_BYTES);
    td_hash_u64(hash, stamp->size);
    td_hash_u64(hash, (uint64_t)stamp->mtime.tv_sec);
    if (stamp->has_writer)
        td_hash_u64(hash, true);
    if (portable)
        return;
    td_hash_u64(hash, (uint64_t)stamp->mtime.tv_nsec);
    td_hash_u64(hash, (uint64_t)stamp->changed.tv_sec);
    td_hash_u64(hash, (uint64_t)stamp->changed.tv_nsec);
    td_hash_u64(hash, stamp->inode); /* a link may be retargeted to a file with equal times */
}

td_model *td_model_ref(td_model *model)
{
    model->references++;
    return model;
}

void td_model_unref(td_model *model)
{
    if (!model || --model->references > 0)
        return;
    for (size_t i = 0; i < model->member_count; i++)
        td_table_unref(model->members[i].table);
    td_model_unref(model->history.served);
    td_arena_free(&model->arena);
    free(model);
}

static void release(void *model)
{
    td_model_unref(model);
}

td_status td_model_hold(const td_model *model, td_arena *holder, td_error *err)
{
    return td_arena_defer(holder, release, td_model_ref((td_model *)model), err);
}

size_t td_model_seek(const td_model *model, td_text name)
{
    return td_tensors_seek(model->tensors, model->tensor_count, name);
}

const td_tensor *td_model_tensor(const td_model *model, td_text name)
{
    return td_tensors_find(model->tensors, model->tensor_count, name);
}

const td_file *td_model_file(const td_model *model, td_text name)
{
    for (size_t i = 0; i < model->member_count; i++)
        if (td_text_is(name, model->members[i].file.name))
            return &model->members[i].file;
    return NULL;
}

static bool member_name_at(td_text *name, const void *members, size_t at)
{
    *name = td_text_of(((const td_member *)members)[at].file.name);
    return true;
}

td_status td_model_find_file(const td_file **file, const td_model *model, td_text name,
                             td_error *err)
{
    *file = td_model_file(model, name);
    if (*file)
        return TD_OK;
    td_nearest nearest = {.wanted = name, .max_count = TD_MAX_NEAREST};
    /* Only shards can be many, and numbered shards are in the order of their names. */
    td_nearest_search(&nearest, member_name_at, model->members, model->weight_count);
    for (size_t i = model->weight_count; i < model->member_count; i++)
        td_nearest_offer(&nearest, td_text_of(model->members[i].file.name));
    return td_fail(err, TD_FILE_NOT_FOUND, "'%.*s' is not among its listed files%s", TD_SHOW(name),
                   td_nearest_hint(&nearest));
}

td_status td_model_read_meta(td_meta *meta, const td_model *model, td_error *err)
{
    for (size_t i = 0; i < model->member_count && model->members[i].table; i++) {
        /* The table may have been read through another snapshot's link, which may be gone. */
        const td_member *member = &model->members[i];
        td_table here = {.file = member->file, .importer = member->table->importer};
        TD_TRY(td_meta_read(meta, &here, err));
    }
    return TD_OK;
}

uint64_t td_model_meta_memory(const td_model *model)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < model->member_count && model->members[i].table; i++)
        bytes += model->members[i].table->header_memory;
    return td_min(bytes, 2 * (uint64_t)TD_MAX_METADATA_BYTES);
}

td_status td_model_verify(const td_model *model, td_error *err)
{
    for (size_t i = 0; i < model->member_count; i++)
        TD_TRY(td_file_verify(&model->members[i].file, err));
    return TD_OK;
}
