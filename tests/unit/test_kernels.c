/* The converters: every instruction set against plain C, and plain C's 16-bit floats against their
 * definition. */
#include <math.h>

#include "instruction_sets.h"
#include "kernels/number.h"

enum { GUARD = 64, GUARD_BYTE = 0xA5, CODES = 1 << 16 };

static const td_kernels *const reference = &sets[0];

/* The input ends where its allocation does, so that AddressSanitizer sees any read past it. */
static void check_against_plain_c(td_dtype from, td_target to, const uint8_t *data, size_t blocks,
                                  size_t shift)
{
    size_t in = blocks * td_dtypes[from].block_bytes;
    size_t out = blocks * td_dtypes[from].block_elements * TD_TARGET_BYTES(to);
    size_t start = GUARD + shift, size = start + out + GUARD;
    uint8_t *src = allocate(shift + in), *want = allocate(size), *got = allocate(size);
    memcpy(src + shift, data, in);

    /* Copying the reference's output leaves the guards intact even if it overran. */
    reference->convert[from][to](got, data, blocks);
    memset(want, GUARD_BYTE, size);
    memcpy(want + start, got, out);

    for (size_t set = 0; set < set_count; set++) {
        memset(got, GUARD_BYTE, size);
        sets[set].convert[from][to](got + start, src + shift, blocks);
        if (memcmp(got, want, size) != 0)
            print_error("%s, %zu blocks of %s to %s\n", td_isa_names[sets[set].isa], blocks,
                        td_dtypes[from].name, td_dtypes[td_target_dtype(to)].name);
        assert_true(memcmp(got, want, size) == 0);
    }
    free(src);
    free(want);
    free(got);
}

static void check_every_target(td_dtype from, const uint8_t *data, size_t blocks, size_t shift)
{
    for (td_target to = 0; to < TD_TARGET_COUNT; to++)
        if (td_can_convert(from, to))
            check_against_plain_c(from, to, data, blocks, shift);
}

static void a_kernel_exists_exactly_where_a_conversion_is_allowed(void **state)
{
    (void)state;
    for (size_t set = 0; set < set_count; set++)
        for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++)
            for (td_target to = 0; to < TD_TARGET_COUNT; to++)
                assert_int_equal(sets[set].convert[from][to] != NULL, td_can_convert(from, to));
}

static void each_set_brings_its_own_kernels(void **state)
{
    (void)state;
    for (size_t set = 1; set < set_count; set++) {
        assert_true(sets[set].isa > sets[set - 1].isa);
        for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++)
            if (td_dtypes[from].type_class == TD_CLASS_BLOCK || from == TD_BF16)
                assert_true(sets[set].convert[from][TD_TO_F16] !=
                            sets[set - 1].convert[from][TD_TO_F16]);
    }
}

static void every_short_length_matches_from_odd_addresses(void **state)
{
    (void)state;
    uint8_t data[4096];
    uint64_t seed = 1;
    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++) {
        /* Past two of the widest steps, or past two rounds of the block kernels' double buffer. */
        size_t most = td_dtypes[from].type_class == TD_CLASS_BLOCK ? 5 : 70;
        for (size_t blocks = 0; blocks <= most; blocks++) {
            fill_random(data, blocks * td_dtypes[from].block_bytes, &seed);
            check_every_target(from, data, blocks, 1 + 2 * random_below(&seed, 32));
        }
    }
}

/* Wherever a type keeps its scales, they are often zero, subnormal, huge, infinite or NaN here. */
static void extreme_values_match(void **state)
{
    (void)state;
    static const uint8_t edges[] = {0x00, 0x00, 0x00, 0x01, 0x7B, 0x7C, 0x7F, 0x80, 0xFC, 0xFF};
    uint64_t seed = 2;
    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++) {
        size_t blocks = 1024, size = blocks * td_dtypes[from].block_bytes;
        uint8_t *data = allocate(size);
        for (size_t i = 0; i < size; i++) {
            uint64_t pick = random_below(&seed, 3 * sizeof edges / 2);
            data[i] = pick < sizeof edges ? edges[pick] : (uint8_t)next_random(&seed);
        }
        check_every_target(from, data, blocks, 1);
        free(data);
    }
}

static void every_code_of_one_and_two_bytes_matches(void **state)
{
    (void)state;
    static uint16_t codes[CODES];
    for (size_t i = 0; i < CODES; i++)
        codes[i] = (uint16_t)i;
    for (td_dtype from = 0; from < TD_DTYPE_COUNT; from++)
        if (td_dtypes[from].block_bytes <= 2)
            check_every_target(from, (const uint8_t *)codes,
                               td_dtypes[from].block_bytes == 2 ? CODES : 2 * 256, 1);
}

static void integers_under_a_byte_come_low_bits_first(void **state)
{
    (void)state;
    static const uint8_t bytes[] = {0x78, 0xE4};
    static const struct {
        td_dtype dtype;
        int64_t values[8];
    } cases[] = {{TD_U4, {8, 7, 4, 14}},
                 {TD_I4, {-8, 7, 4, -2}},
                 {TD_U2, {0, 2, 3, 1, 0, 1, 2, 3}},
                 {TD_I2, {0, -2, -1, 1, 0, 1, -2, -1}}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        int64_t integers[8] = {0};
        float floats[8] = {0};
        reference->convert[cases[i].dtype][TD_TO_I64]((uint8_t *)integers, bytes, sizeof bytes);
        reference->convert[cases[i].dtype][TD_TO_F32]((uint8_t *)floats, bytes, sizeof bytes);
        assert_memory_equal(integers, cases[i].values, sizeof integers);
        for (size_t k = 0; k < 8; k++)
            assert_true(floats[k] == (float)cases[i].values[k]);
    }
}

typedef struct half_type {
    td_dtype dtype;
    unsigned mantissa_bits, bias;
    uint16_t infinity, nan;
} half_type;

static const half_type half_types[] = {{TD_F16, 10, 15, 0x7C00, TD_NAN_F16},
                                       {TD_BF16, 7, 127, 0x7F80, TD_NAN_BF16}};

/* By IEEE 754's formula. Infinity's code gives the power of two that rounding treats it as. */
static double value_of(const half_type *type, unsigned magnitude)
{
    unsigned one = 1u << type->mantissa_bits, exponent = magnitude / one;
    uint64_t power = (uint64_t)(1023 + exponent - type->bias - type->mantissa_bits) << 52;
    return (exponent ? one + magnitude % one : 2 * magnitude) * td_load_f64(&power);
}

static void every_half_widens_to_its_value(void **state)
{
    (void)state;
    static uint16_t codes[CODES];
    static uint32_t want[CODES], got[CODES];
    for (const half_type *type = half_types; type < half_types + 2; type++) {
        for (unsigned code = 0; code < CODES; code++) {
            unsigned magnitude = code & 0x7FFF;
            float value = magnitude < type->infinity ? (float)value_of(type, magnitude) : INFINITY;
            codes[code] = (uint16_t)code;
            want[code] =
                magnitude > type->infinity ? TD_NAN_F32 : td_bits_of(code >> 15 ? -value : value);
        }
        for (size_t set = 0; set < set_count; set++) {
            sets[set].convert[type->dtype][TD_TO_F32]((uint8_t *)got, (uint8_t *)codes, CODES);
            assert_memory_equal(got, want, sizeof want);
        }
    }
}

/* Tries each value, the midpoint to the next one, and the floats on either side of that. */
static void narrowing_rounds_to_nearest_even_around_every_half(void **state)
{
    (void)state;
    static uint32_t values[CODES][4];
    static uint16_t want[CODES][4], got[CODES][4];
    for (const half_type *type = half_types; type < half_types + 2; type++) {
        for (unsigned code = 0; code < CODES; code++) {
            unsigned magnitude = code & 0x7FFF, sign = code >> 15 << 31;
            uint16_t down = (uint16_t)code, up = (uint16_t)(code + 1);
            if (magnitude < type->infinity) {
                double value = value_of(type, magnitude), next = value_of(type, magnitude + 1);
                uint32_t exact = sign | td_bits_of((float)value);
                uint32_t tie = sign | td_bits_of((float)((value + next) / 2));
                memcpy(values[code], (uint32_t[]){exact, tie - 1, tie, tie + 1}, sizeof *values);
                memcpy(want[code], (uint16_t[]){down, down, code % 2 ? up : down, up},
                       sizeof *want);
            } else {
                uint32_t top = sign | td_bits_of(INFINITY);
                uint16_t infinity = (uint16_t)(sign >> 16 | type->infinity), nan = type->nan;
                memcpy(values[code], (uint32_t[]){top - 1, top, top + 1, top | code << 7},
                       sizeof *values);
                memcpy(want[code], (uint16_t[]){infinity, infinity, nan, nan}, sizeof *want);
            }
        }
        for (size_t set = 0; set < set_count; set++) {
            td_convert_fn *narrow = sets[set].convert[TD_F32][td_target_of(type->dtype)];
            narrow((uint8_t *)got, (uint8_t *)values, 4 * CODES);
            assert_memory_equal(got, want, sizeof want);
        }
    }
}

int main(void)
{
    find_sets();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_kernel_exists_exactly_where_a_conversion_is_allowed),
        cmocka_unit_test(each_set_brings_its_own_kernels),
        cmocka_unit_test(every_short_length_matches_from_odd_addresses),
        cmocka_unit_test(extreme_values_match),
        cmocka_unit_test(every_code_of_one_and_two_bytes_matches),
        cmocka_unit_test(integers_under_a_byte_come_low_bits_first),
        cmocka_unit_test(every_half_widens_to_its_value),
        cmocka_unit_test(narrowing_rounds_to_nearest_even_around_every_half),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
