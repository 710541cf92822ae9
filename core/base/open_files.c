#include "core/base/open_files.h"

static size_t index_of(const td_open_files *files, const td_file *file)
{
    size_t at = 0;
    while (at < files->count && files->list[at].file != file)
        at++;
    return at;
}

static td_status check(struct td_open_file *open, td_error *err)
{
    if (!open->is_reused)
        return td_file_check_unwritten(open->file, open->fd, err);
    TD_TRY(td_file_check_reused(open->file, err));
    open->is_reused = false;
    return TD_OK;
}

static td_status check_and_close(td_open_files *files, size_t at, td_error *err)
{
    struct td_open_file *open = &files->list[at];
    TD_TRY(check(open, err));
    td_file_close(open->file, open->fd);
    memmove(open, open + 1, (--files->count - at) * sizeof *open);
    return TD_OK;
}

td_status td_open_files_get(int *fd, td_open_files *files, const td_file *file, td_error *err)
{
    size_t at = index_of(files, file);
    if (at < files->count) {
        files->list[at].is_idle = false;
        *fd = files->list[at].fd;
        return TD_OK;
    }
    while (at-- > 0)
        if (files->list[at].is_idle || (at == 0 && files->count == TD_MAX_OPEN_FILES))
            TD_TRY(check_and_close(files, at, err));
    bool is_reused = !file->stamp.has_writer && td_file_reuse(fd, file);
    if (!is_reused)
        TD_TRY(td_file_open(fd, file, err));
    td_status status = td_file_check_closed(file, err);
    if (status == TD_OK)
        files->list[files->count++] = (struct td_open_file){file, *fd, false, is_reused};
    else
        td_file_close(file, *fd);
    return status;
}

int td_open_files_find(const td_open_files *files, const td_file *file)
{
    size_t at = index_of(files, file);
    return at < files->count ? files->list[at].fd : -1;
}

td_status td_open_files_read(void *dst, td_open_files *files, const td_file *file, uint64_t offset,
                             size_t length, td_error *err)
{
    int fd;
    TD_TRY(td_open_files_get(&fd, files, file, err));
    return td_file_read(dst, file, fd, offset, length, err);
}

td_status td_open_files_check(td_open_files *files, td_error *err)
{
    for (size_t i = 0; i < files->count; i++)
        TD_TRY(check(&files->list[i], err));
    return TD_OK;
}

void td_open_files_mark_idle(td_open_files *files)
{
    for (size_t i = 0; i < files->count; i++)
        files->list[i].is_idle = true;
}

void td_open_files_close(td_open_files *files)
{
    for (size_t i = 0; i < files->count; i++)
        td_file_close(files->list[i].file, files->list[i].fd);
    files->count = 0;
}
