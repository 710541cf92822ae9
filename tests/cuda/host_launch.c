/* The client's launches, run on the host at once. Its "device memory" is ordinary memory. */
#include "core/client/native/launch.h"
#include "tests/cuda/double.h"

td_cuda_error td_launch_blocks(td_cuda_job job, int ordinal, void *stream)
{
    (void)ordinal, (void)stream;
    run_kernel_on_host(job);
    return NULL;
}

td_cuda_error td_launch_area(td_area_job job, int ordinal, void *stream)
{
    (void)ordinal, (void)stream;
    run_decode_on_host(&job);
    return NULL;
}
