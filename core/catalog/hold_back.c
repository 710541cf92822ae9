#include "core/catalog/hold_back.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

#include "core/base/clock.h"
#include "core/base/util.h"
#include "core/model/names.h"

enum { QUIET_MS = 5000, ABANDONED_MS = 60 * 60 * 1000 };

td_status td_hold_if_written(td_model_builder *builder, td_watch *watch, td_error *err)
{
    for (size_t i = 0; i < TD_ITEM_COUNT(&builder->members, td_member); i++) {
        td_file *file = &TD_ITEMS(&builder->members, td_member)[i].file;
        TD_TRY(td_version_track(&file->stamp, file->path, td_watch_saw_writer, watch, err));
        td_error cause;
        bool is_needed = i < builder->weight_count || td_index_extension(file->name);
        if (is_needed && td_file_check_closed(file, &cause) != TD_OK)
            td_model_builder_fail(builder, cause.code, "%s", cause.message);
    }
    return TD_OK;
}

/* ---- Shards ---- */

typedef struct comparison {
    size_t changed, unchanged; /* a file with a new name counts in neither */
    struct timespec latest;    /* the time of the last change */
} comparison;

static uint64_t age_ms(struct timespec then)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    if (!td_is_later(now, then) || then.tv_sec < 0)
        return then.tv_sec < 0 ? UINT64_MAX : 0;
    return (uint64_t)((now.tv_sec - then.tv_sec) * 1000 + (now.tv_nsec - then.tv_nsec) / 1000000);
}

/* Compares runs of members by name. */
static comparison compare_files(const td_member *files, size_t count, const td_member *old,
                                size_t old_count)
{
    comparison c = {0};
    for (size_t i = 0, at = 0; i < count; i++) {
        const td_file *now = &files[i].file;
        /* Each search starts where the last one ended, since the order rarely changes. */
        for (size_t tries = 0; tries < old_count; tries++) {
            const td_file *was = &old[at++ % old_count].file;
            if (strcmp(was->name, now->name) != 0)
                continue;
            if (td_stamp_equal(&was->stamp, &now->stamp)) {
                c.unchanged++;
            } else if (!c.changed++ || td_is_later(now->stamp.changed, c.latest)) {
                c.latest = now->stamp.changed;
            }
            break;
        }
    }
    return c;
}

static comparison compare_shards(const td_model_builder *builder, const td_model *model)
{
    return compare_files(TD_ITEMS(&builder->members, td_member), builder->weight_count,
                         model->members, model->weight_count);
}

static comparison compare_members(const td_model_builder *builder, const td_model *model)
{
    return compare_files(TD_ITEMS(&builder->members, td_member),
                         TD_ITEM_COUNT(&builder->members, td_member), model->members,
                         model->member_count);
}

static uint64_t find_last_change(const td_model_builder *builder, const td_model *previous,
                                 const td_file *directory, const comparison *c)
{
    uint64_t now = td_now_ms();
    /* The change may be much older than this scan. A new link shows only in the directory. */
    if (previous->code == TD_OK)
        return now - td_min(now, td_min(age_ms(c->latest), age_ms(directory->stamp.changed)));
    bool is_same = compare_shards(builder, previous).unchanged == builder->weight_count;
    return is_same && previous->history.changed_ms ? previous->history.changed_ms : now;
}

static bool is_copy_of_a_shard(const char *name, const td_model_builder *builder)
{
    td_text target = td_temporary_file_target(name);
    for (size_t i = 0; target.length && i < builder->weight_count; i++)
        if (td_text_is(target, td_base_name(TD_ITEMS(&builder->members, td_member)[i].file.name)))
            return true;
    return target.data && !target.length;
}

/* Leaves `name` empty unless a copier's temporary file lies beside the shards. */
static td_status find_copier(char name[NAME_MAX + 1], const td_model_builder *builder,
                             const comparison *c, td_error *err)
{
    char path[PATH_MAX];
    const char *shard = TD_ITEMS(&builder->members, td_member)->file.path;
    snprintf(path, sizeof path, "%.*s", (int)(td_base_name(shard) - shard), shard);
    DIR *directory = opendir(path);
    if (!directory)
        return td_fail_errno(err, errno, "cannot list %s", path);
    const struct dirent *item;
    while (!name[0] && (errno = 0, item = readdir(directory))) {
        struct stat info;
        if (!is_copy_of_a_shard(item->d_name, builder))
            continue;
        /* rsync sets an old mtime just before it renames its file, but that updates the ctime. */
        bool is_abandoned = fstatat(dirfd(directory), item->d_name, &info, 0) == 0 &&
                            age_ms(info.st_mtim) > ABANDONED_MS &&
                            !td_is_later(info.st_ctim, c->latest);
        if (!is_abandoned)
            snprintf(name, NAME_MAX + 1, "%s", item->d_name);
    }
    int errnum = name[0] ? 0 : errno;
    closedir(directory);
    return errnum ? td_fail_errno(err, errnum, "cannot list %s", path) : TD_OK;
}

/* An ONNX graph that is unchanged while its external data changes was edited in place, not exported
 * again, so there is no other file to wait for. */
static bool keeps_its_graph(const td_model_builder *builder, const td_model *served)
{
    const td_member *first = TD_ITEMS(&builder->members, td_member);
    return first->table->external_count && !builder->is_distributed &&
           td_stamp_equal(&first->file.stamp, &served->members->file.stamp);
}

td_status td_hold_if_mixed(td_model_builder *builder, td_model *previous, const td_file *directory,
                           td_error *err)
{
    td_history *history = &builder->history;
    history->directory = directory->stamp.inode;
    /* A directory that was swapped in is complete, even if it shares shards with the old one. */
    if (!previous || previous->history.directory != history->directory)
        return TD_OK;
    history->served = previous->code == TD_OK ? previous : previous->history.served;
    history->is_edited = previous->history.is_edited;
    if (!history->served || builder->error.code != TD_OK || !builder->weight_count)
        return TD_OK;
    comparison all = compare_members(builder, history->served);
    history->is_edited |= all.changed > 0;
    if (!all.changed)
        return TD_OK;

    comparison shards = compare_shards(builder, history->served);
    char copier[NAME_MAX + 1] = "";
    if (builder->weight_count > 1 ||
        !shards.changed) /* a model's only file of weights cannot be a mix of versions */
        TD_TRY(find_copier(copier, builder, &all, err));
    if (copier[0])
        td_model_builder_fail(
            builder, TD_MODEL_CHANGED,
            "some of its files have changed, and %s shows that more are being copied; let "
            "the copy finish, or delete that file if it was given up",
            copier);
    if (!shards.changed || !shards.unchanged || keeps_its_graph(builder, history->served))
        return TD_OK;
    history->changed_ms = td_max(find_last_change(builder, previous, directory, &shards), 1);
    if (td_now_ms() - history->changed_ms < QUIET_MS)
        td_model_builder_fail(
            builder, TD_MODEL_CHANGED,
            "%zu of its %zu files of weights have just changed; it is served again once "
            "the others have too, or after %d quiet seconds",
            shards.changed, builder->weight_count, QUIET_MS / 1000);
    return TD_OK;
}
