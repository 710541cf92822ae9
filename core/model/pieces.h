/* Makes the whole tensors of a distributed checkpoint from the pieces that its tables list. */
#pragma once

#include "core/model/model.h"

/* Sets the model's tensors and pieces. The members with tables come first, and then the files that
 * those name, in order. */
td_status td_join_pieces(td_model *model, const td_member *members, size_t member_count,
                         td_arena *arena, td_error *err);
