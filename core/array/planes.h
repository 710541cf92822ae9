/* The stored bytes that an entry's values are decoded from, for a client that decodes by itself. */
#pragma once

#include "core/array/tensor_set.h"

typedef enum td_decoding {
    TD_BY_SERVER, /* they are computed in some other way, or refused */
    TD_BY_DTYPE,  /* the one plane, the codes, holds blocks of the entry's dtype */
    TD_BY_LAYOUT,
} td_decoding;

/* For an entry of a dequantized set. It checks a quantized weight, and gives its layout. */
td_status td_entry_decoding(td_decoding *decoding, td_quant_layout *layout, const td_entry *entry,
                            td_error *err);
/* Makes the entry the plane of this name: a U8 matrix of the file's lines. */
td_status td_entry_to_plane(td_entry *entry, td_text name, td_arena *arena, td_error *err);
