#include "kernels/kernels.h"

#include "kernels/isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

const char *const td_isa_names[TD_ISA_COUNT] = {"scalar", "avx2", "avx512", "neon"};

static const td_dtype target_dtypes[TD_TARGET_COUNT] = {TD_F32, TD_F16, TD_BF16, TD_F64, TD_I64};

td_dtype td_target_dtype(td_target to)
{
    return target_dtypes[to];
}

td_target td_target_of(td_dtype dtype)
{
    td_target to = 0;
    while (to < TD_TARGET_COUNT && target_dtypes[to] != dtype)
        to++;
    return to;
}

bool td_can_convert(td_dtype from, td_target to)
{
#define DECODES(ID, ...) [TD_##ID] = true,
    static const bool decodes[TD_DTYPE_COUNT] = {TD_PLAIN_TYPES(DECODES) TD_SUBBYTE_TYPES(DECODES)
                                                     TD_BLOCK_TYPES(DECODES)};
    if (to == TD_TO_I64 && (td_dtype_is_real(from) || from == TD_U64))
        return false;
    return decodes[from];
}

unsigned td_isa_available(void)
{
    unsigned mask = 1u << TD_ISA_SCALAR;
#if defined(__x86_64__)
    /* __builtin_cpu_supports also checks that the system saves the wide registers. */
    unsigned eax, ebx, ecx, edx;
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
                __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (avx2)
        mask |= 1u << TD_ISA_AVX2;
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        mask |= 1u << TD_ISA_AVX512;
#elif defined(__aarch64__)
    mask |= 1u << TD_ISA_NEON;
#endif
    return mask;
}

unsigned td_isa_up_to(td_isa cap)
{
    return 1u << TD_ISA_SCALAR | 1u << cap | (cap == TD_ISA_AVX512 ? 1u << TD_ISA_AVX2 : 0);
}

void td_kernels_init(td_kernels *kernels, unsigned isa_mask)
{
    *kernels = (td_kernels){TD_ISA_SCALAR, .quant = td_quant_loops_c, .reduce = td_reducers_c};
    td_kernels_use_scalar(kernels);
    isa_mask &= td_isa_available();
#if defined(__x86_64__)
    if (isa_mask & 1u << TD_ISA_AVX2) {
        td_kernels_use_avx2(kernels);
        kernels->quant = td_quant_loops_avx2;
        kernels->reduce = td_reducers_avx2;
    }
    if (isa_mask & 1u << TD_ISA_AVX512)
        td_kernels_use_avx512(kernels);
#elif defined(__aarch64__)
    if (isa_mask & 1u << TD_ISA_NEON)
        td_kernels_use_neon(kernels);
#endif
    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++)
        if (!td_can_convert(from, TD_TO_I64))
            kernels->convert[from][TD_TO_I64] = NULL;
}
