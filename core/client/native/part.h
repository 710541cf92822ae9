/* What the Python package calls, through ctypes: decoding a part of a tensor from the stored bytes
 * that a daemon sent. tensord/kernels.py mirrors these structs. */
#pragma once

#include "kernels/quant/check.h"

TD_BEGIN_C

#define TD_EXPORT __attribute__((visibility("default")))

/* How a tensor, seen as a matrix, follows from its planes. */
typedef struct td_recipe {
    td_quant_layout layout; /* with a dtype, only its rows and columns count */
    uint64_t plane_bytes[TD_PLANE_COUNT];
    td_dtype dtype; /* of the blocks that are the only plane; TD_DTYPE_UNKNOWN for a layout */
} td_recipe;

/* An area of that matrix, and where one buffer holds what it is decoded from. */
typedef struct td_part {
    td_area area;
    td_box boxes[TD_PLANE_COUNT];     /* of the file's lines; empty if there is no such plane */
    uint64_t offsets[TD_PLANE_COUNT]; /* of each box, whose lines follow without gaps */
    uint64_t stored_end;              /* the rest of the buffer is room to work in */
    uint64_t buffer_bytes;
} td_part;

/* What returns a string gives NULL for success, and otherwise a static phrase. */

/* The value of the "dtype", "plane", "packing" or "last_step" of this name; or -1. */
TD_EXPORT int td_enum_value(const char *kind, const char *name);
/* The "converter" version, or the size of a "recipe" or a "part". */
TD_EXPORT size_t td_library_fact(const char *name);

/* The recipe may hold anything. The functions below take only one that has passed. */
TD_EXPORT const char *td_recipe_check(const td_recipe *recipe, td_dtype to);
/* Widens part->area to whole blocks, and fills in the rest. */
TD_EXPORT const char *td_part_plan(td_part *part, const td_recipe *recipe);
/* The buffer's stored bytes may hold anything. It must pass before it is decoded. */
TD_EXPORT const char *td_part_check(const td_part *part, const td_recipe *recipe,
                                    const uint8_t *buffer);
/* Writes the area's values in row-major order. */
TD_EXPORT void td_part_decode(uint8_t *dst, const td_part *part, const td_recipe *recipe,
                              td_dtype to, uint8_t *buffer);
/* Queues the same on a CUDA stream. dst and the buffer, up to stored_end, are that GPU's memory. */
TD_EXPORT const char *td_part_launch(uint8_t *dst, const td_part *part, const td_recipe *recipe,
                                     td_dtype to, const uint8_t *buffer, int ordinal, void *stream);

TD_END_C
