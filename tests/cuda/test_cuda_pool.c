/* The pool with its CUDA accelerator, over the test double. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "core/base/util.h"
#include "core/gpu/cuda.h"
#include "core/gpu/selftest.h"
#include "tests/cuda/double.h"
#include "tests/unit/unit.h"

/* Q4_K to F64 fills a piece with few elements, which keeps the tests quick. */
enum {
    BLOCK_OUT = 256 * 8,
    PIECE = TD_PIECE_BYTES / BLOCK_OUT,
    MAX_BLOCKS = 9 * PIECE + 7,
    FOREVER_MS = 3600 * 1000,
};

static td_kernels cpu;
static uint8_t src[MAX_BLOCKS * 144], want[MAX_BLOCKS * BLOCK_OUT];
static td_pool *pool;
static td_accelerator *gpu;

/* Stands for a conversion at which the CPU is hopeless. */
static void slow_kernel(uint8_t *restrict dst, const uint8_t *restrict source, size_t blocks)
{
    cpu.convert[TD_Q8_0][TD_TO_F16](dst, source, blocks);
    usleep(20 * 1000);
}

static td_status try_to_start(uint64_t workspaces, uint64_t idle_ms, td_error *err)
{
    td_kernels timed = cpu;
    timed.convert[TD_Q8_0][TD_TO_F16] = slow_kernel;
    td_cuda_options options = {&td_cuda, 1, workspaces * TD_WORKSPACE_BYTES, idle_ms, &timed};
    TD_TRY(td_cuda_new(&gpu, &options, err));
    return td_pool_new(&pool, 2, ~0u, gpu, err);
}

static void start(uint64_t workspaces, uint64_t idle_ms)
{
    td_error err;
    if (try_to_start(workspaces, idle_ms, &err) != TD_OK)
        fail_msg("%s", err.message);
    the_double.launches = the_double.allocations = the_double.most_busy_streams = 0;
}

static int stop(void **state)
{
    (void)state;
    td_pool_free(pool);
    pool = NULL;
    bool left_open = the_double.is_open;
    the_double = (double_state){0};
    return left_open;
}

/* Into an odd address, with a guard after it. */
static bool converts_exactly(size_t first, size_t blocks)
{
    size_t bytes = blocks * BLOCK_OUT;
    uint8_t *got = calloc(bytes + 2, 1);
    if (!got)
        return false;
    td_pool_convert(pool, (td_conversion){TD_Q4_K, TD_TO_F64, TD_DEVICE_CUDA}, got + 1,
                    src + first * 144, blocks);
    bool exact = memcmp(got + 1, want + first * BLOCK_OUT, bytes) == 0 && !got[bytes + 1];
    free(got);
    return exact;
}

static td_device choice(td_device asked, td_dtype from, uint64_t blocks)
{
    td_conversion conversion = {from, TD_TO_F16, asked};
    td_pool_choose_device(&conversion, pool, blocks);
    return conversion.device;
}

static void pieces_are_exact_whether_streams_run_late_or_early(void **state)
{
    (void)state;
    static const size_t counts[] = {0, 1, PIECE - 1, PIECE, PIECE + 1, 4 * PIECE, MAX_BLOCKS - 7};
    start(8, FOREVER_MS);
    for (size_t i = 0; i < 2 * TD_COUNT(counts); i++) {
        the_double.eager = i % 2;
        assert_true(converts_exactly(i % 7, counts[i / 2]));
    }
    assert_int_equal(gpu->usage(gpu).conversions, 2 * TD_COUNT(counts));
    assert_int_equal(gpu->usage(gpu).fallbacks, 0);
}

static void four_pieces_are_in_flight_and_their_memory_is_reused(void **state)
{
    (void)state;
    start(8, FOREVER_MS);
    assert_int_equal(gpu->usage(gpu).bytes, 0);
    assert_true(converts_exactly(0, MAX_BLOCKS));
    assert_int_equal(the_double.launches, 10);
    assert_int_equal(the_double.most_busy_streams, 4);
    assert_true(converts_exactly(1, 5 * PIECE));
    assert_int_equal(the_double.allocations, 2 * 4);
    assert_int_equal(the_double.device_bytes, 4 * TD_WORKSPACE_BYTES);
    assert_int_equal(gpu->usage(gpu).bytes, the_double.device_bytes);
}

static void *convert_several(void *seed)
{
    for (int i = 0; i < 6; i++)
        if (!converts_exactly(random_below(seed, PIECE), 1 + random_below(seed, 3 * PIECE)))
            return seed;
    return NULL;
}

static void convert_on_threads(void)
{
    pthread_t threads[6];
    uint64_t seeds[] = {1, 2, 3, 4, 5, 6};
    void *wrong[TD_COUNT(threads)];
    for (size_t i = 0; i < TD_COUNT(threads); i++)
        assert_int_equal(pthread_create(&threads[i], NULL, convert_several, &seeds[i]), 0);
    for (size_t i = 0; i < TD_COUNT(threads); i++)
        pthread_join(threads[i], &wrong[i]);
    for (size_t i = 0; i < TD_COUNT(threads); i++)
        assert_null(wrong[i]);
}

static void threads_share_the_capped_memory_while_it_is_swept(void **state)
{
    for (uint64_t workspaces = 1; workspaces <= 3; workspaces += 2) {
        start(workspaces, 1);
        convert_on_threads();
        assert_int_equal(double_snapshot().most_device_bytes, workspaces * TD_WORKSPACE_BYTES);
        assert_int_equal(gpu->usage(gpu).conversions, 36);
        assert_int_equal(stop(state), 0);
    }
}

static void idle_memory_is_given_back_again_and_again(void **state)
{
    (void)state;
    start(8, 20);
    for (int round = 0; round < 2; round++) {
        assert_true(converts_exactly(0, 2 * PIECE));
        for (int i = 0; i < 20 * 1000 && gpu->usage(gpu).bytes; i++)
            usleep(1000);
        double_state seen = double_snapshot();
        assert_int_equal(seen.device_bytes + seen.pinned_bytes + gpu->usage(gpu).bytes, 0);
    }
    assert_int_equal(double_snapshot().launches, 4);
}

static void expect_fault_survived(const char *call, unsigned spared, bool gpu_finishes)
{
    td_accelerator_usage before = gpu->usage(gpu);
    the_double.failing = call;
    the_double.spared = spared;
    assert_true(converts_exactly(spared, 4 * PIECE + 1));
    assert_null(the_double.failing);
    assert_int_equal(the_double.busy_streams, 0);
    td_accelerator_usage after = gpu->usage(gpu);
    assert_int_equal(after.errors, before.errors + 1);
    assert_int_equal(after.fallbacks, before.fallbacks + !gpu_finishes);
    assert_int_equal(after.bytes, the_double.device_bytes);
    assert_int_equal(after.bytes, the_double.pinned_bytes);
    assert_false(after.lost);
}

static void a_fault_in_any_call_costs_no_byte(void **state)
{
    (void)state;
    static const char *const allocating[] = {"device_new", "pinned_new", "stream_new"};
    static const char *const per_piece[] = {"upload", "launch", "download", "wait"};
    start(8, FOREVER_MS);
    for (size_t i = 0; i < TD_COUNT(allocating); i++)
        expect_fault_survived(allocating[i], 0, false);
    /* Once there is one workspace, the lack of another is no reason to give up. */
    for (size_t i = 0; i < TD_COUNT(allocating); i++)
        expect_fault_survived(allocating[i], 1, true);
    expect_fault_survived("use", 0, false);
    for (size_t i = 0; i < TD_COUNT(per_piece); i++)
        for (unsigned piece = 0; piece < 5; piece += 2)
            expect_fault_survived(per_piece[i], piece, false);

    assert_true(converts_exactly(3, 5 * PIECE));
    assert_int_equal(gpu->usage(gpu).conversions, TD_COUNT(allocating) + 1);
}

static void a_sticky_fault_ends_the_use_of_the_gpu(void **state)
{
    (void)state;
    start(2, FOREVER_MS);
    assert_int_equal(choice(TD_DEVICE_AUTO, TD_Q8_0, 1 << 20), TD_DEVICE_CUDA);
    the_double.failing = "wait";
    the_double.spared = 5;
    the_double.sticky = true;
    convert_on_threads();
    td_accelerator_usage usage = gpu->usage(gpu);
    assert_true(usage.lost && usage.errors && usage.fallbacks);
    assert_int_equal(usage.conversions + usage.fallbacks, 36);
    assert_int_equal(choice(TD_DEVICE_AUTO, TD_Q8_0, 1 << 20), TD_DEVICE_CPU);
    assert_int_equal(choice(TD_DEVICE_CUDA, TD_Q8_0, 1 << 20), TD_DEVICE_CPU);

    assert_true(converts_exactly(0, 1));
    assert_int_equal(gpu->usage(gpu).errors, usage.errors);
}

static void auto_follows_the_calibration_and_keeps_away_after_a_fault(void **state)
{
    (void)state;
    start(8, FOREVER_MS);
    assert_int_equal(choice(TD_DEVICE_AUTO, TD_Q8_0, 1 << 20), TD_DEVICE_CUDA);
    assert_int_equal(choice(TD_DEVICE_AUTO, TD_BF16, 1), TD_DEVICE_CPU);
    assert_int_equal(choice(TD_DEVICE_CPU, TD_Q8_0, 1 << 20), TD_DEVICE_CPU);
    expect_fault_survived("launch", 0, false);
    assert_int_equal(choice(TD_DEVICE_AUTO, TD_Q8_0, 1 << 20), TD_DEVICE_CPU);
    assert_int_equal(choice(TD_DEVICE_CUDA, TD_BF16, 1), TD_DEVICE_CUDA);
}

static void the_choice_weighs_size_type_and_idle_cores(void **state)
{
    (void)state;
    /* A block of Q4_K moves 656 bytes: 66 ns of waiting, of which 33 ns keep a core busy. */
    td_calibration c = {.chunk_bytes = 4 << 20, .elapsed = {20000, 0.1}, .on_host = {10000, 0.05}};
    c.cpu_per_block[TD_Q4_K][TD_TO_F16] = 100;
    c.cpu_per_block[TD_Q6_K][TD_TO_F16] = 60;
    c.cpu_per_block[TD_BF16][TD_TO_F16] = 0.2;
    assert_true(td_calibration_favours_gpu(&c, TD_Q4_K, TD_TO_F16, 100000, 1));
    assert_false(td_calibration_favours_gpu(&c, TD_Q4_K, TD_TO_F16, 100, 1));
    assert_false(td_calibration_favours_gpu(&c, TD_Q4_K, TD_TO_F16, 0, 0));
    assert_false(td_calibration_favours_gpu(&c, TD_Q4_K, TD_TO_F16, 100000, 2));
    assert_false(td_calibration_favours_gpu(&c, TD_Q6_K, TD_TO_F16, 100000, 1));
    assert_true(td_calibration_favours_gpu(&c, TD_Q6_K, TD_TO_F16, 100000, 0));
    assert_false(td_calibration_favours_gpu(&c, TD_BF16, TD_TO_F16, 100000000, 0));
}

static void expect_refusal(const char *words)
{
    td_error err;
    assert_int_equal(try_to_start(8, FOREVER_MS, &err), TD_DEVICE_UNAVAILABLE);
    if (!strstr(err.message, words))
        fail_msg("no '%s' in: %s", words, err.message);
    assert_false(the_double.is_open);
}

static void flush_subnormals(td_cuda_job job)
{
    uint32_t *bits = (uint32_t *)job.dst;
    for (size_t i = 0; job.to == TD_TO_F32 && i < job.elements; i++)
        bits[i] &= bits[i] & 0x7F800000 ? ~0u : 0x80000000;
}

static void use_cudas_nan(td_cuda_job job)
{
    uint16_t *bits = (uint16_t *)job.dst;
    for (size_t i = 0; job.from == TD_Q4_K && job.to == TD_TO_F16 && i < job.elements; i++)
        bits[i] = bits[i] == 0x7E00 ? 0x7FFF : bits[i];
}

static void spoil_the_last_byte(td_cuda_job job)
{
    if (job.from == TD_Q2_0 && job.to == TD_TO_F64)
        job.dst[(size_t)job.elements * 8 - 1] ^= 0x80;
}

static void the_self_check_refuses_a_gpu_that_differs(void **state)
{
    (void)state;
    the_double.tamper = flush_subnormals;
    expect_refusal("BF16 to F32 differs");
    the_double.tamper = use_cudas_nan;
    expect_refusal("Q4_K to F16 differs");
    the_double.tamper = spoil_the_last_byte;
    expect_refusal("Q2_0 to F64 differs");
}

static void a_fault_at_start_up_is_named_and_leaves_nothing_behind(void **state)
{
    (void)state;
    static const char *const calls[] = {"open",       "use",        "device_new",
                                        "pinned_new", "stream_new", "upload",
                                        "launch",     "download",   "wait"};
    for (size_t i = 0; i < 2 * TD_COUNT(calls); i++) {
        the_double = (double_state){.failing = calls[i / 2], .sticky = i % 2};
        expect_refusal("fault was injected");
    }
}

int main(void)
{
    td_kernels plain_c;
    td_kernels_init(&plain_c, 1u << TD_ISA_SCALAR);
    td_kernels_init(&cpu, ~0u);
    fill_random(src, sizeof src, &(uint64_t){1});
    plain_c.convert[TD_Q4_K][TD_TO_F64](want, src, MAX_BLOCKS);

    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(pieces_are_exact_whether_streams_run_late_or_early, stop),
        cmocka_unit_test_teardown(four_pieces_are_in_flight_and_their_memory_is_reused, stop),
        cmocka_unit_test_teardown(threads_share_the_capped_memory_while_it_is_swept, stop),
        cmocka_unit_test_teardown(idle_memory_is_given_back_again_and_again, stop),
        cmocka_unit_test_teardown(a_fault_in_any_call_costs_no_byte, stop),
        cmocka_unit_test_teardown(a_sticky_fault_ends_the_use_of_the_gpu, stop),
        cmocka_unit_test_teardown(auto_follows_the_calibration_and_keeps_away_after_a_fault, stop),
        cmocka_unit_test(the_choice_weighs_size_type_and_idle_cores),
        cmocka_unit_test_teardown(the_self_check_refuses_a_gpu_that_differs, stop),
        cmocka_unit_test_teardown(a_fault_at_start_up_is_named_and_leaves_nothing_behind, stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
