/* A quantized weight of a model: its layout, and the tensors that hold its planes. */
#pragma once

#include "core/base/open_files.h"
#include "core/model/model.h"
#include "kernels/quant/layout.h"

enum { TD_MAX_COMPANIONS = 6 };

typedef enum td_weight_state {
    TD_WEIGHT_UNCHECKED,
    TD_WEIGHT_IN_ORDER, /* it has no group index, or one that changes nothing */
    TD_WEIGHT_SHUFFLED,
} td_weight_state;

typedef struct td_weight {
    const char *refusal; /* why it cannot be decoded. If set, nothing else is */

    const char *scheme;
    td_text name; /* the logical one, such as X.weight for X.qweight */
    const uint64_t *shape;
    size_t ndim;
    td_quant_layout layout;
    const td_tensor *tensors[TD_PLANE_COUNT]; /* NULL where the scheme has no such plane */
    /* The codes' dtype gives values, which its one companion scales. It has no planes. */
    bool has_own_values;
    bool may_borrow_zeros;          /* see check_zeros in weight.c */
    _Atomic(td_weight_state) state; /* what td_weight_check found */

    /* Every tensor but the codes that decoding uses up, whether or not it is a plane. */
    const td_tensor *companions[TD_MAX_COMPANIONS];
    size_t companion_count;
} td_weight;

/* What one stored tensor is to the model's quantized weights. */
typedef struct td_role {
    const td_weight *weight; /* whose codes it holds; or NULL */
    bool is_used_up;         /* as a companion, and only by weights that can be decoded */
} td_role;

/* Gives a role for each of the model's tensors, from the arena; or NULL if none is quantized. It
 * reads settings, but no plane. It fails only for transient reasons, such as a file that changed.
 */
td_status td_find_weights(const td_role **roles, const td_model *model, td_arena *arena,
                          td_error *err);

/* TD_NEEDS_SCALES, with the reason, unless the weight can be decoded. The first call that succeeds
 * may read the group index and the zero points. */
td_status td_weight_check(const td_weight *weight, const td_model *model, td_error *err);
/* Checks entries [first, first + count) of the group index. *is_shuffled is set, never cleared. */
td_status td_check_groups(bool *is_shuffled, const td_weight *weight, const uint8_t *entries,
                          uint64_t first, size_t count, td_error *err);
/* TD_STALE_FILE if the settings have changed since they were indexed, or a companion that is in
 * none of the open files. */
td_status td_weight_verify(const td_weight *weight, const td_model *model,
                           const td_open_files *files, td_error *err);
