#include "kernels/cuda/kernel.h"
#include "tests/cuda/double.h"

/* Tiles and threads go backwards, and shared memory starts as rubbish, since CUDA promises no
 * order and no contents. */
void run_kernel_on_host(td_cuda_job job)
{
    for (uint32_t index = TD_GPU_TILES(job); index--;) {
        td_gpu_tile tile;
        memset(&tile, 0x5A, sizeof tile);
        for (uint32_t thread = TD_GPU_THREADS; thread--;)
            td_gpu_unpack(&tile, job, index, thread);
        for (uint32_t thread = TD_GPU_THREADS; thread--;)
            td_gpu_store(&tile, job, index, thread);
    }
}
