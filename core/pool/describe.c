#include "core/pool/describe.h"

#include "core/json/json.h"

static json_t *describe_cpu(const td_pool *pool)
{
    return json_pack("{ss ss si}", "device", td_device_names[TD_DEVICE_CPU], "isa",
                     td_isa_names[td_pool_kernels(pool)->isa], "workers",
                     (int)td_pool_workers(pool));
}

static json_t *describe_gpu(td_accelerator_usage gpu)
{
    // clang-format off
    return json_pack("{ss si so sb s{sIsI} sI sI sI}",
        "device", td_device_names[TD_DEVICE_CUDA],
        "ordinal", gpu.ordinal,
        "name", td_json_string(gpu.name),
        "lost", gpu.lost,
        "memory", "bytes", (json_int_t)gpu.bytes, "capacity", (json_int_t)gpu.capacity,
        "conversions", (json_int_t)gpu.conversions,
        "fallbacks", (json_int_t)gpu.fallbacks,
        "errors", (json_int_t)gpu.errors);
    // clang-format on
}

json_t *td_pool_describe(const td_pool *pool)
{
    td_accelerator *gpu = td_pool_accelerator(pool);
    return gpu ? json_pack("[oo]", describe_cpu(pool), describe_gpu(gpu->usage(gpu)))
               : json_pack("[o]", describe_cpu(pool));
}
