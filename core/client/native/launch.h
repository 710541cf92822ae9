/* Every CUDA call that the client makes. launch.cu implements them, or absent.c without nvcc. They
 * only queue work on a stream of the caller's. */
#pragma once

#include "kernels/cuda/area.h"

TD_BEGIN_C

td_cuda_error td_launch_blocks(td_cuda_job job, int ordinal, void *stream);
td_cuda_error td_launch_area(td_area_job job, int ordinal, void *stream);

TD_END_C
