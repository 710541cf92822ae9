/* The driver of a build without nvcc. It finds no card, so nothing else of it is called. */
#include "kernels/cuda/driver.h"

static td_cuda_error refuse(td_cuda_card *card, int ordinal)
{
    (void)card;
    (void)ordinal;
    return "this tensord was built without CUDA (that needs nvcc when CMake first runs)";
}

const td_cuda_driver td_cuda = {.find = refuse};
