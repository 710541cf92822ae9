/* For a layout that another process sent: the names that it travels under, and whether it is one
 * that decode.c and reference.h can be trusted with. */
#pragma once

#include "kernels/quant/decode.h"

TD_BEGIN_C

/* In the order of their enums. Each list ends with NULL. */
extern const char *const td_plane_names[], *const td_packing_names[], *const td_last_step_names[];

/* More values than this could overflow a count of bits. */
#define TD_MAX_LAYOUT_VALUES (UINT64_C(1) << 48)

/* NULL, or a phrase that says what is wrong. plane_bytes[id] is the size of that plane's tensor. */
const char *td_quant_check(const td_quant_layout *layout, const uint64_t *plane_bytes);
/* Whether each of `count` entries of the group index names a group that exists. */
bool td_groups_exist(const td_quant_layout *layout, const uint8_t *entries, size_t count);

TD_END_C
