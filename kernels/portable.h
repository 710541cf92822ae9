/* Macros that let a header compile as C, as C++ and as CUDA device code. */
#pragma once

#ifdef __cplusplus
#define restrict __restrict__
#define TD_BEGIN_C extern "C" {
#define TD_END_C }
#else
#define TD_BEGIN_C
#define TD_END_C
#endif

#define TD_PRAGMA(text) _Pragma(#text)

#ifdef __CUDACC__
#define TD_INLINE static __device__ __forceinline__ __attribute__((unused))
#define TD_TABLE static __device__ const __attribute__((unused))
#define TD_UNROLL(count) TD_PRAGMA(unroll)
#else
#define TD_INLINE static inline __attribute__((always_inline, unused))
#define TD_TABLE static const __attribute__((unused))
#ifdef __SANITIZE_ADDRESS__
#define TD_UNROLL(count) /* unrolled checks take long to compile */
#else
#define TD_UNROLL(count) TD_PRAGMA(GCC unroll count)
#endif

/* td_f16_to_f32 and blocks/unpack.h use the instructions that the including file is compiled for.
 * Every AArch64 build has NEON, so there a file opts in by defining TD_USE_NEON, and the reference
 * stays plain C. */
#if defined(__AVX2__) && defined(__F16C__)
#include <immintrin.h>
#define TD_USE_AVX2
#elif defined(TD_USE_NEON)
#include <arm_neon.h>
#endif
#endif
