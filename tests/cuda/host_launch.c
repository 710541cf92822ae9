/* The client's launches, run on the host at once. Its "device memory" is ordinary memory. */
#include "core/client/native/launch.h"
#include "tests/cuda/double.h"

td_cuda_error td_launch_blocks(td_cuda_job job, int ordinal, void *stream)
{
    (void)ordinal, (void)stream;
    run_kernel_on_host(job);
    return NULL;
}

/* Backwards, and with the spare threads of a last block, as a GPU may. */
td_cuda_error td_launch_area(td_area_job job, int ordinal, void *stream)
{
    (void)ordinal, (void)stream;
    for (uint32_t i = (TD_AREA_VALUES(job.area) / TD_GPU_THREADS + 1) * TD_GPU_THREADS; i--;)
        td_gpu_decode_value(&job, i);
    return NULL;
}
