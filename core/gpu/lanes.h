/* A lane is what one piece of a conversion needs on its way through the GPU: a stream, a pinned
 * buffer and a device buffer. Lanes are made on demand up to a cap, reused, and freed when idle. */
#pragma once

#include "core/base/error.h"
#include "kernels/cuda/driver.h"

/* Each buffer holds a piece's input and then its output. CUDA maps device memory 2 MiB at a time,
 * so nothing is lost to rounding. */
enum { TD_PIECE_BYTES = 1024 * 1024, TD_LANE_BYTES = 2 * TD_PIECE_BYTES };

typedef struct td_lane {
    td_cuda_stream *stream;
    void *pinned, *device;
    uint64_t idle_since;
    struct td_lane *next;
} td_lane;

typedef struct td_lanes td_lanes;

/* `capacity` is in bytes of device memory, and at least TD_LANE_BYTES. */
td_status td_lanes_new(td_lanes **lanes, const td_cuda_driver *driver, int ordinal,
                       uint64_t capacity, uint64_t idle_ms, td_error *err);
/* Every lane must have been given back. */
void td_lanes_free(td_lanes *lanes);

/* At the cap it waits, or else gives NULL. Only a caller that holds no lane may wait. The calling
 * thread must be using the device. */
td_cuda_fault td_lanes_take(td_lane **lane, td_lanes *lanes, bool wait);
/* The lane's stream must have no work left. */
void td_lanes_give_back(td_lanes *lanes, td_lane *lane);
/* Frees the lanes that are not in use, without waiting for them to grow old. */
void td_lanes_trim(td_lanes *lanes);

uint64_t td_lanes_bytes(td_lanes *lanes);
bool td_lanes_all_taken(td_lanes *lanes);
