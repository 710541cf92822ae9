/* The LoRA kernels: plain C against cases worked by hand, and every instruction set against it. */
#include <string.h>

#include "instruction_sets.h"
#include "kernels/lora/reference.h"

enum { WIDE = 2 * TD_LORA_PANEL };

/* The result for one element, which every column and row of a tile must agree on. */
static void expect(uint32_t want, td_target type, float base, const float up[3],
                   const float down[3], float scale)
{
    enum { ROWS = 11, RANK = 3 };
    size_t size = TD_TARGET_BYTES(type);
    float ups[ROWS * RANK], downs[WIDE * RANK];
    for (size_t i = 0; i < COUNT(ups); i++)
        ups[i] = up[i % RANK];
    for (size_t i = 0; i < COUNT(downs); i++)
        downs[i] = down[i / TD_LORA_PANEL % RANK];
    for (size_t set = 0; set < set_count; set++) {
        uint8_t values[ROWS * WIDE * sizeof(float)];
        for (size_t i = 0; i < (size_t)ROWS * WIDE; i++)
            td_write_float(values + i * size, base, type);
        sets[set].add_lora[type](
            &(td_lora_tile){values, WIDE * size, ROWS, WIDE, RANK, ups, downs, 0, scale});
        for (size_t i = 0; i < (size_t)ROWS * WIDE; i++)
            assert_memory_equal(values + i * size, &want, size);
    }
}

static void the_arithmetic_is_as_defined(void **state)
{
    (void)state;
    const float ones[] = {1, 1, 1}, x = 1 + 0x1p-12f; /* x * x is 1 + 2^-11 + 2^-24 */
    expect(td_bits_of(17), TD_TO_F32, 1, (float[]){1, 2, 3}, (float[]){4, 5, 6}, 0.5f);
    /* The sum runs upwards, so the 1 is lost. */
    expect(0, TD_TO_F32, 0, (float[]){1, 0x1p30f, -0x1p30f}, ones, 1);
    /* A product is fused with the sum, but the scale is not fused with the base. */
    expect(td_bits_of(0x1p-24f), TD_TO_F32, 0, (float[]){-1 - 0x1p-11f, x, 0}, (float[]){1, x, 0},
           1);
    expect(0, TD_TO_F32, -1 - 0x1p-11f, (float[]){x, 0, 0}, ones, x);
    /* Narrowing the delta first would make this a tie, and round it down. */
    expect(0x3F81, TD_TO_BF16, 1, (float[]){0x1p-8f, 0x1p-20f, 0}, ones, 1);
    expect(0x3C01, TD_TO_F16, 1, (float[]){0x1p-11f, 0x1p-23f, 0}, ones, 1);
    expect(1, TD_TO_F32, 0, (float[]){0x1p-100f, 0, 0}, (float[]){0x1p-49f, 0, 0}, 1);
    const uint32_t nans[] = {TD_NAN_F32, TD_NAN_F16, TD_NAN_BF16};
    for (td_target type = 0; type < COUNT(nans); type++)
        expect(nans[type], type, -INFINITY, (float[]){INFINITY, 0, 0}, ones, 1);
}

/* Mostly of a size that rounding shows on; now and then any bits at all. */
static float random_float(uint64_t *seed, bool is_wild)
{
    uint32_t bits = (uint32_t)next_random(seed);
    return is_wild && bits % 16 == 0 ? td_float_of((uint32_t)next_random(seed))
                                     : (float)(int32_t)bits * 0x1p-31f;
}

static float *random_floats(size_t count, uint64_t *seed, bool is_wild)
{
    float *values = allocate(count * sizeof *values);
    for (size_t i = 0; i < count; i++)
        values[i] = random_float(seed, is_wild);
    return values;
}

static void every_size_and_alignment_matches_plain_c(void **state)
{
    (void)state;
    uint64_t seed = 15;
    for (unsigned round = 0; round < 900; round++) {
        td_target type = round % 3;
        bool is_wild = round % 4 == 0;
        size_t size = TD_TARGET_BYTES(type), offset = random_below(&seed, 64);
        td_lora_tile t = {.rows = 1 + random_below(&seed, 21),
                          .columns = 1 + random_below(&seed, 130),
                          .rank = 1 + random_below(&seed, 19),
                          .left = random_below(&seed, 70),
                          .scale = random_float(&seed, is_wild)};
        t.pitch = (t.columns + random_below(&seed, 3)) * size;
        size_t bytes = offset + (t.rows - 1) * t.pitch + t.columns * size;
        float *up = random_floats(t.rows * t.rank, &seed, is_wild);
        size_t panels = (t.left + t.columns + TD_LORA_PANEL - 1) / TD_LORA_PANEL;
        float *down = random_floats(panels * TD_LORA_PANEL * t.rank, &seed, is_wild);
        t.up = up;
        t.down = down;
        uint8_t *base = allocate(bytes), *want = allocate(bytes), *got = allocate(bytes);
        fill_random(base, bytes, &seed);
        for (size_t at = offset; !is_wild && at < bytes; at += size)
            td_write_float(base + at, random_float(&seed, false), type);
        for (size_t set = 0; set < set_count; set++) {
            t.values = (uint8_t *)memcpy(set ? got : want, base, bytes) + offset;
            sets[set].add_lora[type](&t);
            if (set) {
                assert_true(sets[set].add_lora[type] != sets[0].add_lora[type]);
                assert_memory_equal(got, want, bytes);
            }
        }
        free(up), free(down), free(base), free(want), free(got);
    }
}

int main(void)
{
    find_sets();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_arithmetic_is_as_defined),
        cmocka_unit_test(every_size_and_alignment_matches_plain_c),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
