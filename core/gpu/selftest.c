#include "core/gpu/selftest.h"

#include <stdlib.h>

#include "core/gpu/samples.h"

enum { CHECKED_BYTES = 36 * 1024 }; /* several thread blocks of any type */

typedef struct buffers {
    uint8_t *source, *want, *got;
} buffers;

static td_status check_samples(bool *differs, td_card *card, const buffers *b, td_error *err)
{
    td_kernels plain_c;
    td_sample sample;
    td_kernels_init(&plain_c, 1u << TD_ISA_SCALAR);
    for (size_t number = 0; td_sample_next(&sample, &number, b->source, CHECKED_BYTES);) {
        td_task on_cpu = td_sample_task(&sample, b->want), on_gpu = td_sample_task(&sample, b->got);
        td_task_run(&on_cpu, &plain_c);
        td_cuda_error error = td_card_run(card, &on_gpu);
        if (error)
            return td_fail(err, TD_DEVICE_UNAVAILABLE, "its %s failed: %s", sample.name, error);
        *differs = memcmp(b->got, b->want, td_task_output_bytes(&on_gpu)) != 0;
        if (*differs)
            return td_fail(err, TD_DEVICE_UNAVAILABLE,
                           "it failed the self-check: its %s differs from the CPU's", sample.name);
    }
    return TD_OK;
}

td_status td_self_check(bool *differs, td_card *card, td_error *err)
{
    size_t room = td_sample_room(CHECKED_BYTES);
    uint8_t *memory = malloc(3 * room);
    if (!memory)
        return td_fail_memory(err);
    buffers b = {memory, memory + room, memory + 2 * room};
    td_sample_anything(b.source, room, 1);
    td_status status = check_samples(differs, card, &b, err);
    td_sample_ordinary(b.source, room, 2);
    if (status == TD_OK)
        status = check_samples(differs, card, &b, err);
    free(memory);
    return status;
}
