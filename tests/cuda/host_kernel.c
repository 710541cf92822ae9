#include "kernels/cuda/area.h"
#include "kernels/cuda/lora.h"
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

void run_decode_on_host(const td_area_job *job)
{
    for (uint32_t i = TD_AREA_BLOCKS(job->area) * TD_GPU_THREADS; i--;)
        td_gpu_decode_value(job, i);
}

void run_merge_on_host(const td_lora_tile *tile, td_target type)
{
    for (uint32_t block = TD_GPU_LORA_BLOCKS(*tile); block--;)
        for (uint32_t thread = TD_GPU_THREADS; thread--;)
            td_gpu_merge_value(tile, type, block, thread);
}
