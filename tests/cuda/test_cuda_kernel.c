/* The CUDA kernel's source, run on the host, against plain C. */
#include <stdlib.h>
#include <string.h>

#include "core/base/util.h"
#include "core/pool/accelerator.h"
#include "kernels/cuda/kernel.h"
#include "tests/cuda/double.h"
#include "tests/unit/unit.h"

static td_kernels plain_c;

static void expect_like_plain_c(const uint8_t *src, td_dtype from, size_t blocks)
{
    enum { GUARD = 64 };
    for (td_target to = 0; to < TD_TARGET_COUNT; to++) {
        if (!td_can_convert(from, to))
            continue;
        size_t bytes = blocks * td_converted_block_bytes(from, to) + GUARD;
        uint8_t *want = malloc(bytes), *got = malloc(bytes);
        assert_true(want && got);
        plain_c.convert[from][to](memset(want, 0xA5, bytes), src, blocks);
        run_kernel_on_host((td_cuda_job){memset(got, 0xA5, bytes), src, from, to,
                                         (uint32_t)blocks * td_dtypes[from].block_elements});
        if (memcmp(got, want, bytes) != 0)
            fail_msg("%zu blocks of %s to %s", blocks, td_dtypes[from].name,
                     td_dtypes[td_target_dtype(to)].name);
        free(want);
        free(got);
    }
}

static void random_blocks_match_on_each_side_of_a_tile(void **state)
{
    (void)state;
    uint64_t seed = 1;
    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++) {
        size_t tile = TD_GPU_TILE / td_dtypes[from].block_elements;
        const size_t counts[] = {1, 3, tile - 1, tile, tile + 1, 9 * tile + 5};
        for (size_t i = 0; i < TD_COUNT(counts); i++) {
            /* No larger than needed, so that AddressSanitizer sees a read past the end. */
            size_t bytes = counts[i] * td_dtypes[from].block_bytes;
            uint8_t *src = malloc(bytes);
            assert_non_null(src);
            fill_random(src, bytes, &seed);
            expect_like_plain_c(src, from, counts[i]);
            free(src);
        }
    }
}

static void every_code_of_the_narrow_types_matches(void **state)
{
    (void)state;
    static uint16_t codes[1 << 16];
    for (size_t i = 0; i < TD_COUNT(codes); i++)
        codes[i] = (uint16_t)i;
    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++)
        if (td_dtypes[from].block_bytes <= sizeof *codes)
            expect_like_plain_c((const uint8_t *)codes, from,
                                td_dtypes[from].block_bytes == 1 ? 2 * 256 : TD_COUNT(codes));
}

int main(void)
{
    td_kernels_init(&plain_c, 1u << TD_ISA_SCALAR);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_blocks_match_on_each_side_of_a_tile),
        cmocka_unit_test(every_code_of_the_narrow_types_matches),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
