/* What the tests of kernels/ share. They need nothing else of tensord, so that tests/neon can build
 * them for another machine. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "kernels/kernels.h"
#include "unit.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

/* The table of each instruction set that this CPU has. The first is plain C. */
static td_kernels sets[TD_ISA_COUNT];
static size_t set_count;

static inline void find_sets(void)
{
    for (td_isa isa = 0; isa < TD_ISA_COUNT; isa++) {
        if (td_isa_available() & 1u << isa) {
            td_kernels_init(&sets[set_count], td_isa_up_to(isa));
            printf("testing %s\n", td_isa_names[sets[set_count++].isa]);
        }
    }
}

static inline void *allocate(size_t size)
{
    void *memory = malloc(size);
    assert_non_null(memory);
    return memory;
}
