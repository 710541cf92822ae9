#include "core/client/native/launch.h"

static const char refusal[] = "the package was built without nvcc; install it again where nvcc is";

td_cuda_error td_launch_blocks(td_cuda_job job, int ordinal, void *stream)
{
    (void)job, (void)ordinal, (void)stream;
    return refusal;
}

td_cuda_error td_launch_area(td_area_job job, int ordinal, void *stream)
{
    (void)job, (void)ordinal, (void)stream;
    return refusal;
}
