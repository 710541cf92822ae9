/* The only file that calls CUDA. It holds no logic that a machine without a GPU could test. */
#include <cuda_runtime.h>
#include <stdio.h>

#include "kernels/cuda/kernel.h"

#define QUOTE(text) #text
#define TEXT_OF(macro) QUOTE(macro)

static __global__ void __launch_bounds__(TD_GPU_THREADS) convert_tiles(td_cuda_job job)
{
    __shared__ td_gpu_tile tile;
    td_gpu_unpack(&tile, job, blockIdx.x, threadIdx.x);
    __syncthreads();
    td_gpu_store(&tile, job, blockIdx.x, threadIdx.x);
}

static td_cuda_fault fault_of(cudaError_t error)
{
    return error == cudaSuccess ? NULL : cudaGetErrorString(error);
}

static td_cuda_fault use(int ordinal)
{
    return fault_of(cudaSetDevice(ordinal));
}

static void close_device(void)
{
    cudaDeviceReset();
}

/* CUDA has one error, and one misleading sentence, for a driver that is old and for none. */
static td_cuda_fault driver_fault(void)
{
    int version = 0;
    cudaDriverGetVersion(&version);
    return version ? "the NVIDIA driver is too old for CUDA " TEXT_OF(__CUDACC_VER_MAJOR__)
                   : "no NVIDIA driver was found";
}

static td_cuda_fault open_device(td_cuda_card *card, int ordinal)
{
    int count = 0;
    cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess)
        return error == cudaErrorInsufficientDriver ? driver_fault() : fault_of(error);
    if (ordinal >= count)
        return "there is no GPU with that number";

    cudaDeviceProp properties;
    error = cudaGetDeviceProperties(&properties, ordinal);
    if (error == cudaSuccess)
        error = cudaSetDevice(ordinal);
    if (error != cudaSuccess)
        return fault_of(error);
    /* By default a thread that waits for the GPU spins, using the core that it was to spare. Where
     * that cannot be changed, the calibration sees the cost. */
    cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync);
    snprintf(card->name, sizeof card->name, "%s", properties.name);
    card->major = properties.major;
    card->minor = properties.minor;
    return NULL;
}

static td_cuda_fault stream_new(td_cuda_stream **stream)
{
    cudaStream_t made;
    cudaError_t error = cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking);
    *stream = error == cudaSuccess ? (td_cuda_stream *)made : NULL;
    return fault_of(error);
}

static void stream_free(td_cuda_stream *stream)
{
    cudaStreamDestroy((cudaStream_t)stream);
}

static td_cuda_fault allocated(void **memory, cudaError_t error)
{
    if (error != cudaSuccess)
        *memory = NULL;
    return fault_of(error);
}

static td_cuda_fault device_new(void **memory, size_t bytes)
{
    return allocated(memory, cudaMalloc(memory, bytes));
}

static void device_free(void *memory)
{
    cudaFree(memory);
}

static td_cuda_fault pinned_new(void **memory, size_t bytes)
{
    return allocated(memory, cudaHostAlloc(memory, bytes, cudaHostAllocDefault));
}

static void pinned_free(void *memory)
{
    cudaFreeHost(memory);
}

static td_cuda_fault upload(td_cuda_stream *stream, void *device, const void *pinned, size_t bytes)
{
    return fault_of(
        cudaMemcpyAsync(device, pinned, bytes, cudaMemcpyHostToDevice, (cudaStream_t)stream));
}

/* Unlike <<<>>> with cudaGetLastError, this cannot report an earlier call's error as its own. */
static td_cuda_fault launch(td_cuda_stream *stream, td_cuda_job job)
{
    void *arguments[] = {&job};
    return fault_of(cudaLaunchKernel((const void *)convert_tiles, dim3(TD_GPU_TILES(job)),
                                     dim3(TD_GPU_THREADS), arguments, 0, (cudaStream_t)stream));
}

static td_cuda_fault download(td_cuda_stream *stream, void *pinned, const void *device,
                              size_t bytes)
{
    return fault_of(
        cudaMemcpyAsync(pinned, device, bytes, cudaMemcpyDeviceToHost, (cudaStream_t)stream));
}

static td_cuda_fault wait_for(td_cuda_stream *stream)
{
    return fault_of(cudaStreamSynchronize((cudaStream_t)stream));
}

static td_cuda_fault recover(int ordinal)
{
    /* The fault may have been that of use, which would leave this thread on device 0. */
    td_cuda_fault fault = use(ordinal);
    return fault ? fault : fault_of(cudaDeviceSynchronize());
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
