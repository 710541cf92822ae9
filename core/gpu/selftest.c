#include "core/gpu/selftest.h"

#include "core/base/scratch.h"
#include "core/gpu/samples.h"

enum { CHECKED_BYTES = 36 * 1024 }; /* several thread blocks of any type */

typedef struct buffers {
    uint8_t *source, *want, *got;
} buffers;

static td_status check_samples(bool *differs, td_card *card, const buffers *b, bool is_brief,
                               td_error *err)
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
        if (is_brief)
            break;
    }
    return TD_OK;
}

td_status td_self_check(bool *differs, td_card *card, td_heap *pinned, bool is_brief, td_error *err)
{
    size_t room = td_sample_room(CHECKED_BYTES);
    td_scratch memory = {.heap = pinned};
    TD_TRY(td_scratch_reserve(&memory, 3 * room, err));
    buffers b = {memory.data, memory.data + room, memory.data + 2 * room};
    td_sample_anything(b.source, room, 1);
    td_status status = check_samples(differs, card, &b, is_brief, err);
    td_sample_ordinary(b.source, room, 2);
    if (status == TD_OK)
        status = check_samples(differs, card, &b, is_brief, err);
    td_scratch_free(&memory);
    return status;
}
