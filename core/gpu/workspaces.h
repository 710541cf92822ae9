/* A workspace is what one piece of a conversion needs on its way through the GPU: a stream, a
 * pinned buffer and a device buffer. They are made on demand up to a cap, reused, and freed when
 * idle. */
#pragma once

#include "core/base/error.h"
#include "kernels/cuda/driver.h"

/* Each buffer holds a piece's input and then its output. CUDA maps device memory 2 MiB at a time,
 * so nothing is lost to rounding. */
enum { TD_PIECE_BYTES = 1024 * 1024, TD_WORKSPACE_BYTES = 2 * TD_PIECE_BYTES };

typedef struct td_workspace {
    td_cuda_stream *stream;
    void *pinned, *device;
    uint64_t idle_since;
    struct td_workspace *next;
} td_workspace;

typedef struct td_workspaces td_workspaces;

/* `capacity` is in bytes of device memory, and at least TD_WORKSPACE_BYTES. */
td_status td_workspaces_new(td_workspaces **workspaces, const td_cuda_driver *driver, int ordinal,
                            uint64_t capacity, uint64_t idle_ms, td_error *err);
/* Every workspace must have been released. */
void td_workspaces_free(td_workspaces *workspaces);

/* At the cap, this waits if `wait` is set and otherwise gives NULL. Only a caller that holds no
 * workspace may wait. The calling thread must have called the driver's use(). */
td_cuda_error td_workspaces_acquire(td_workspace **workspace, td_workspaces *workspaces, bool wait);
/* The workspace's stream must have no work left. */
void td_workspaces_release(td_workspaces *workspaces, td_workspace *workspace);
/* Frees the idle workspaces now, without waiting for idle_ms. */
void td_workspaces_trim(td_workspaces *workspaces);

uint64_t td_workspaces_bytes(td_workspaces *workspaces);
bool td_workspaces_all_in_use(td_workspaces *workspaces);
