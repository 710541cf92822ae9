/* The daemon's only file that calls CUDA. It holds no logic that a machine without a GPU could
 * test. */
#include <cuda_runtime.h>
#include <stdio.h>

#include "kernels/cuda/kernel.h"

#define QUOTE(text) #text
#define TEXT_OF(macro) QUOTE(macro)

static td_cuda_error error_of(cudaError_t status)
{
    return status == cudaSuccess ? NULL : cudaGetErrorString(status);
}

static td_cuda_error use(int ordinal)
{
    return error_of(cudaSetDevice(ordinal));
}

static void close_device(void)
{
    cudaDeviceReset();
}

/* CUDA reports a missing driver with the same code and text as an old one. */
static td_cuda_error driver_error(void)
{
    int version = 0;
    cudaDriverGetVersion(&version);
    return version ? "the NVIDIA driver is too old for CUDA " TEXT_OF(__CUDACC_VER_MAJOR__)
                   : "no NVIDIA driver was found";
}

static td_cuda_error open_device(td_cuda_card *card, int ordinal)
{
    int count = 0;
    cudaError_t status = cudaGetDeviceCount(&count);
    if (status != cudaSuccess)
        return status == cudaErrorInsufficientDriver ? driver_error() : error_of(status);
    if (ordinal >= count)
        return "there is no GPU with that number";

    cudaDeviceProp properties;
    status = cudaGetDeviceProperties(&properties, ordinal);
    if (status == cudaSuccess)
        status = cudaSetDevice(ordinal);
    if (status != cudaSuccess)
        return error_of(status);
    /* By default a thread spins while it waits for the GPU, which wastes a core. If this call
     * fails, the calibration measures that cost. */
    cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync);
    snprintf(card->name, sizeof card->name, "%s", properties.name);
    card->major = properties.major;
    card->minor = properties.minor;
    return NULL;
}

static td_cuda_error stream_new(td_cuda_stream **stream)
{
    cudaStream_t made;
    cudaError_t status = cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking);
    *stream = status == cudaSuccess ? (td_cuda_stream *)made : NULL;
    return error_of(status);
}

static void stream_free(td_cuda_stream *stream)
{
    cudaStreamDestroy((cudaStream_t)stream);
}

static td_cuda_error allocated(void **memory, cudaError_t status)
{
    if (status != cudaSuccess)
        *memory = NULL;
    return error_of(status);
}

static td_cuda_error device_new(void **memory, size_t bytes)
{
    return allocated(memory, cudaMalloc(memory, bytes));
}

static void device_free(void *memory)
{
    cudaFree(memory);
}

static td_cuda_error pinned_new(void **memory, size_t bytes)
{
    return allocated(memory, cudaHostAlloc(memory, bytes, cudaHostAllocDefault));
}

static void pinned_free(void *memory)
{
    cudaFreeHost(memory);
}

static td_cuda_error upload(td_cuda_stream *stream, void *device, const void *pinned, size_t bytes)
{
    return error_of(
        cudaMemcpyAsync(device, pinned, bytes, cudaMemcpyHostToDevice, (cudaStream_t)stream));
}

/* Unlike <<<>>> with cudaGetLastError, this cannot report an earlier call's error as its own. */
static td_cuda_error launch(td_cuda_stream *stream, td_cuda_job job)
{
    void *arguments[] = {&job};
    return error_of(cudaLaunchKernel((const void *)td_convert_tiles, dim3(TD_GPU_TILES(job)),
                                     dim3(TD_GPU_THREADS), arguments, 0, (cudaStream_t)stream));
}

static td_cuda_error download(td_cuda_stream *stream, void *pinned, const void *device,
                              size_t bytes)
{
    return error_of(
        cudaMemcpyAsync(pinned, device, bytes, cudaMemcpyDeviceToHost, (cudaStream_t)stream));
}

static td_cuda_error wait_for(td_cuda_stream *stream)
{
    return error_of(cudaStreamSynchronize((cudaStream_t)stream));
}

static td_cuda_error recover(int ordinal)
{
    /* The call that failed may have been use(), which would leave this thread on device 0. */
    td_cuda_error error = use(ordinal);
    return error ? error : error_of(cudaDeviceSynchronize());
}

const td_cuda_driver td_cuda = {
    .open = open_device,
    .use = use,
    .close = close_device,
    .stream_new = stream_new,
    .stream_free = stream_free,
    .device_new = device_new,
    .device_free = device_free,
    .pinned_new = pinned_new,
    .pinned_free = pinned_free,
    .upload = upload,
    .launch = launch,
    .download = download,
    .wait = wait_for,
    .recover = recover,
};
