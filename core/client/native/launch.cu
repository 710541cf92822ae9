/* The device belongs to the program that loaded this, so nothing here allocates, waits, sets a flag
 * or resets. This runtime and that program's share the device's primary context, and so its streams
 * and memory. */
#include <cuda_runtime.h>

#include "core/client/native/launch.h"

static td_cuda_error launch(const void *kernel, uint32_t blocks, void *job, int ordinal,
                            void *stream)
{
    cudaError_t status = cudaSetDevice(ordinal);
    if (status == cudaSuccess)
        status = cudaLaunchKernel(kernel, dim3(blocks), dim3(TD_GPU_THREADS), &job, 0,
                                  (cudaStream_t)stream);
    return status == cudaSuccess ? NULL : cudaGetErrorString(status);
}

td_cuda_error td_launch_blocks(td_cuda_job job, int ordinal, void *stream)
{
    return launch((const void *)td_convert_tiles, TD_GPU_TILES(job), &job, ordinal, stream);
}

td_cuda_error td_launch_area(td_area_job job, int ordinal, void *stream)
{
    return launch((const void *)td_decode_area, TD_AREA_BLOCKS(job.area), &job, ordinal, stream);
}
