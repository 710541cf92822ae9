/* Whether a delta fits a base. */
#pragma once

#include "core/fit/sites.h"
#include "core/model/model.h"

typedef enum td_verdict { TD_UNSURE, TD_FITS, TD_DOES_NOT_FIT } td_verdict;

typedef struct td_fit {
    td_verdict verdict;
    td_buffer why; /* the caller frees it, whatever the status */
    bool has_counts;
    size_t counts[TD_OUTCOME_COUNT];
} td_fit;

/* Compares kinds. `family` is a family or a kind; anything else is TD_INVALID_PARAMETER. */
td_status td_fit_family(td_fit *fit, const td_model *delta, const char *family, td_error *err);
/* Finds each of the delta's modules in the base, and compares their shapes. */
td_status td_fit_base(td_fit *fit, const td_model *delta, const td_model *base, td_error *err);

/* The family whose spellings are translated between the delta and a base of this family, which
 * may be NULL, and these tensors; or NULL. */
const char *td_fit_spelling(const td_model *delta, const char *family, const td_tensor *tensors,
                            size_t count);

/* About the most memory that td_fit_base takes: a few spellings of each of the base's modules. */
static inline uint64_t td_fit_memory(const td_model *base)
{
    return base->tensor_count * 512;
}

static inline size_t td_fit_matched(const td_fit *fit)
{
    return fit->counts[TD_MATCHED] + fit->counts[TD_MATCHED_BY_NAME];
}

/* The modules that are not skipped. */
static inline size_t td_fit_targets(const td_fit *fit)
{
    return td_fit_matched(fit) + fit->counts[TD_WIDENS_INPUT] + fit->counts[TD_WRONG_SHAPE] +
           fit->counts[TD_ABSENT];
}
