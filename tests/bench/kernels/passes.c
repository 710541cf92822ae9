/* The loops that suite_kernels.py times. Each fills one output buffer again and again, from
 * successive chunks of the input. */
#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "kernels/kernels.h"

typedef struct pass {
    uint8_t *dst;
    const uint8_t *src;
    size_t chunks, chunk_elements, block_elements, block_bytes;
} pass;

typedef void ggml_decoder(const void *src, float *dst, int64_t elements);

td_convert_fn *find_kernel(const char *cap, const char *from, const char *to);
void run_kernel(const pass *p, td_convert_fn *kernel);
void run_memset(const pass *p);
void run_ggml_f32(const pass *p, ggml_decoder *decode);
void run_ggml_f16(const pass *p, ggml_decoder *decode);

/* As the daemon does with TENSORD_ISA. */
static void choose_kernels(td_kernels *kernels, const char *cap)
{
    td_isa isa = 0;
    while (isa < TD_ISA_COUNT && strcmp(td_isa_names[isa], cap) != 0)
        isa++;
    td_kernels_init(kernels, isa < TD_ISA_COUNT ? td_isa_up_to(isa) : ~0u);
}

td_convert_fn *find_kernel(const char *cap, const char *from, const char *to)
{
    td_kernels kernels;
    choose_kernels(&kernels, cap);
    return kernels.convert[td_dtype_by_name(from)][td_target_of(td_dtype_by_name_any_case(to))];
}

static const uint8_t *input_at(const pass *p, size_t chunk, size_t element)
{
    return p->src + (chunk * p->chunk_elements + element) / p->block_elements * p->block_bytes;
}

void run_kernel(const pass *p, td_convert_fn *kernel)
{
    for (size_t chunk = 0; chunk < p->chunks; chunk++)
        kernel(p->dst, input_at(p, chunk, 0), p->chunk_elements / p->block_elements);
}

void run_memset(const pass *p)
{
    void *(*volatile fill)(void *, int, size_t) = memset; /* or all but the last call would go */
    for (size_t chunk = 0; chunk < p->chunks; chunk++)
        fill(p->dst, 1, p->chunk_elements * sizeof(float));
}

void run_ggml_f32(const pass *p, ggml_decoder *decode)
{
    for (size_t chunk = 0; chunk < p->chunks; chunk++)
        decode(input_at(p, chunk, 0), (float *)p->dst, (int64_t)p->chunk_elements);
}

enum { TILE = 16 * 1024 / sizeof(float) };

#if defined(__x86_64__)
__attribute__((target("avx,f16c"))) static void narrow_tile(uint8_t *dst, const float *tile)
{
#pragma GCC unroll 4
    for (size_t i = 0; i < TILE; i += 8)
        _mm_storeu_si128((__m128i_u *)(dst + 2 * i),
                         _mm256_cvtps_ph(_mm256_load_ps(tile + i), _MM_FROUND_TO_NEAREST_INT));
}
#else
static void narrow_tile(uint8_t *dst, const float *tile)
{
    for (size_t i = 0; i < TILE; i++)
        ((_Float16 *)dst)[i] = (_Float16)tile[i];
}
#endif

/* ggml's decoder into a tile that stays in the first-level cache, then the CPU's own narrowing. */
void run_ggml_f16(const pass *p, ggml_decoder *decode)
{
    _Alignas(64) float tile[TILE];
    for (size_t chunk = 0; chunk < p->chunks; chunk++) {
        for (size_t at = 0; at < p->chunk_elements; at += TILE) {
            decode(input_at(p, chunk, at), tile, TILE);
            narrow_tile(p->dst + 2 * at, tile);
        }
    }
}
