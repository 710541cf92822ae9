/* The part of a plane that is in memory, and its cells as numbers. */
#pragma once

#include "core/base/scratch.h"
#include "core/model/model.h"
#include "core/quant/weight.h"
#include "core/source/source.h"
#include "kernels/kernels.h"

/* Rows [top, bottom) and columns [left, right) of a weight. */
typedef struct td_area {
    uint64_t top, bottom, left, right;
} td_area;

/* Zeroed means empty. */
typedef struct td_window {
    const td_weight *weight;
    const td_plane *plane;
    td_area area;
    td_scratch memory;
    uint64_t first_line, first_byte;
    size_t pitch;
} td_window;

typedef struct td_loader {
    const td_model *model;
    td_source *source;
    const td_kernels *kernels;
    td_scratch lines; /* as the file has them, on their way to a window */
} td_loader;

bool td_window_covers(const td_window *window, const td_plane *plane, td_area area);
td_status td_window_load(td_window *window, td_loader *loader, const td_weight *weight,
                         const td_plane *plane, td_area area, td_error *err);

/* The cells that cover one row, from its cell `first` on. The window must cover them. */
void td_window_cells(float *dst, const td_window *window, const td_loader *loader, uint64_t row,
                     uint64_t first, size_t count);
/* The same for the codes. `table` has the values of 4-bit ones that are not numbers. */
void td_window_codes(float *dst, const td_window *window, const td_loader *loader,
                     const float *table, uint64_t row, uint64_t first, size_t count);

static inline const uint8_t *td_window_at(const td_window *window, uint64_t line, uint64_t byte)
{
    return window->memory.data + (line - window->first_line) * window->pitch +
           (byte - window->first_byte);
}
