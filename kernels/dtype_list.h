/* Every type that a tensor can be stored in, one row each. The enum, the info table and the
 * kernels of every instruction set are all expanded from these lists. Ids and sizes of the block
 * types are ggml's. */
#pragma once

#define TD_NO_GGML_ID (-1)

// clang-format off

/* Types whose elements are whole bytes. `exact` is the C type that holds every value; plain.h has
 * the reader td_read_<name>(src).
 *    ID, name, class, bytes, exact, ggml id, NumPy descr */
#define TD_PLAIN_TYPES(X) \
    X(BOOL,        b8,       TD_CLASS_BOOL,     1, int64_t,  TD_NO_GGML_ID, "|b1") \
    X(U8,          u8,       TD_CLASS_UNSIGNED, 1, int64_t,  TD_NO_GGML_ID, "|u1") \
    X(I8,          i8,       TD_CLASS_SIGNED,   1, int64_t,  24,            "|i1") \
    X(U16,         u16,      TD_CLASS_UNSIGNED, 2, int64_t,  TD_NO_GGML_ID, "<u2") \
    X(I16,         i16,      TD_CLASS_SIGNED,   2, int64_t,  25,            "<i2") \
    X(U32,         u32,      TD_CLASS_UNSIGNED, 4, int64_t,  TD_NO_GGML_ID, "<u4") \
    X(I32,         i32,      TD_CLASS_SIGNED,   4, int64_t,  26,            "<i4") \
    X(U64,         u64,      TD_CLASS_UNSIGNED, 8, uint64_t, TD_NO_GGML_ID, "<u8") \
    X(I64,         i64,      TD_CLASS_SIGNED,   8, int64_t,  27,            "<i8") \
    X(F16,         f16,      TD_CLASS_FLOAT,    2, float,    1,             "<f2") \
    X(BF16,        bf16,     TD_CLASS_FLOAT,    2, float,    30,            NULL)  \
    X(F32,         f32,      TD_CLASS_FLOAT,    4, float,    0,             "<f4") \
    X(F64,         f64,      TD_CLASS_FLOAT,    8, double,   28,            "<f8") \
    X(F8_E5M2,     e5m2,     TD_CLASS_FLOAT,    1, float,    TD_NO_GGML_ID, NULL)  \
    X(F8_E4M3,     e4m3,     TD_CLASS_FLOAT,    1, float,    TD_NO_GGML_ID, NULL)  \
    X(F8_E8M0,     e8m0,     TD_CLASS_FLOAT,    1, float,    TD_NO_GGML_ID, NULL)  \
    X(F8_E4M3FNUZ, e4m3fnuz, TD_CLASS_FLOAT,    1, float,    TD_NO_GGML_ID, NULL)  \
    X(F8_E5M2FNUZ, e5m2fnuz, TD_CLASS_FLOAT,    1, float,    TD_NO_GGML_ID, NULL)

/* Types of several elements a byte; plain.h has the reader td_read_<name>(src, index).
 *    ID, name, class, elements a byte, exact */
#define TD_SUBBYTE_TYPES(X) \
    X(F4, f4, TD_CLASS_FLOAT,    2, float)   \
    X(I4, i4, TD_CLASS_SIGNED,   2, int64_t) \
    X(U4, u4, TD_CLASS_UNSIGNED, 2, int64_t) \
    X(I2, i2, TD_CLASS_SIGNED,   4, int64_t) \
    X(U2, u2, TD_CLASS_UNSIGNED, 4, int64_t)

/* Quantized blocks: value = scale * code - offset, where `group` elements share a scale and an
 * offset. blocks/ has the unpacker td_unpack_<name>.
 *    ID, name, elements, bytes, group, has offsets, ggml id */
#define TD_BLOCK_TYPES(X) \
    X(Q4_0,    q4_0,     32,  18,  32, false, 2)  \
    X(Q4_1,    q4_1,     32,  20,  32, true,  3)  \
    X(Q5_0,    q5_0,     32,  22,  32, false, 6)  \
    X(Q5_1,    q5_1,     32,  24,  32, true,  7)  \
    X(Q8_0,    q8_0,     32,  34,  32, false, 8)  \
    X(Q8_1,    q8_1,     32,  36,  32, false, 9)  \
    X(Q2_K,    q2_k,    256,  84,  16, true,  10) \
    X(Q3_K,    q3_k,    256, 110,  16, false, 11) \
    X(Q4_K,    q4_k,    256, 144,  32, true,  12) \
    X(Q5_K,    q5_k,    256, 176,  32, true,  13) \
    X(Q6_K,    q6_k,    256, 210,  16, false, 14) \
    X(Q8_K,    q8_k,    256, 292, 256, false, 15) \
    X(IQ2_XXS, iq2_xxs, 256,  66,  32, false, 16) \
    X(IQ2_XS,  iq2_xs,  256,  74,  16, false, 17) \
    X(IQ3_XXS, iq3_xxs, 256,  98,  32, false, 18) \
    X(IQ1_S,   iq1_s,   256,  50,  32, false, 19) \
    X(IQ4_NL,  iq4_nl,   32,  18,  32, false, 20) \
    X(IQ3_S,   iq3_s,   256, 110,  32, false, 21) \
    X(IQ2_S,   iq2_s,   256,  82,  16, false, 22) \
    X(IQ4_XS,  iq4_xs,  256, 136,  32, false, 23) \
    X(IQ1_M,   iq1_m,   256,  56,  16, false, 29) \
    X(TQ1_0,   tq1_0,   256,  54, 256, false, 34) \
    X(TQ2_0,   tq2_0,   256,  66, 256, false, 35) \
    X(MXFP4,   mxfp4,    32,  17,  32, false, 39) \
    X(NVFP4,   nvfp4,    64,  36,  16, false, 40) \
    X(Q1_0,    q1_0,    128,  18, 128, false, 41) \
    X(Q2_0,    q2_0,     64,  18,  64, false, 42) \
    X(MXFP4_OLLAMA, mxfp4_ollama, 32, 17, 32, false, TD_NO_GGML_ID)

/* Types that are served as stored and never converted.
 *    ID, class, elements, bytes, ggml id, NumPy descr */
#define TD_OPAQUE_TYPES(X) \
    X(F6_E2M3, TD_CLASS_FLOAT,   4,  3, TD_NO_GGML_ID, NULL)   \
    X(F6_E3M2, TD_CLASS_FLOAT,   4,  3, TD_NO_GGML_ID, NULL)   \
    X(C64,     TD_CLASS_COMPLEX, 1,  8, TD_NO_GGML_ID, "<c8")  \
    X(C128,    TD_CLASS_COMPLEX, 1, 16, TD_NO_GGML_ID, "<c16")

// clang-format on
