/* The check that a card must pass before it serves. */
#pragma once

#include "core/gpu/card.h"

/* Runs every sample, and fails unless the bytes are those of plain C. *differs tells wrong bytes
 * from an error, which may pass. */
td_status td_self_check(bool *differs, td_card *card, td_error *err);
