/* A GPU while it is open: its context, one block of its memory, and some streams. A task goes to it
 * straight from the memory that holds its inputs, and comes back straight to where its caller wants
 * the result. */
#pragma once

#include "core/pool/accelerator.h"
#include "kernels/cuda/driver.h"

typedef struct td_card td_card;

/* Pins the heap's block, and takes as much of the GPU's memory. */
td_cuda_error td_card_open(td_card **card, const td_cuda_driver *driver, int ordinal,
                           const td_heap *pinned);
/* Gives all of it back. No task may be under way. */
void td_card_close(td_card *card);

/* The GPU memory that a task takes. */
size_t td_card_bytes_for(const td_task *task);
/* For a task that fits the card's memory. It waits while other tasks have that. Whether or not it
 * fails, the GPU has stopped using the task's memory when it returns. */
td_cuda_error td_card_run(td_card *card, const td_task *task);
/* Whether an error was one that CUDA calls sticky. */
bool td_card_is_lost(td_card *card);
