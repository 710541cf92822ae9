"""Prints kernels/blocks/grids.h from the tables of the gguf package.

python tests/tools/make_grids.py > kernels/blocks/grids.h
"""

import gguf.quants
import numpy as np

HEAD = """\
/* Made by tests/tools/make_grids.py; do not edit.
 *
 * The grids are constants of ggml's IQ formats, read from the gguf Python package (MIT licence,
 * copyright Georgi Gerganov and the ggml authors). An entry is a row of 4 or 8 bytes, first column
 * lowest. */
#pragma once

#include <stdint.h>

#include "kernels/portable.h"

// clang-format off
"""


def grid(name: str) -> np.ndarray:
    quant = getattr(gguf.quants, name)
    quant.init_grid()
    return np.asarray(quant.grid[0, 0], np.int64)


def table(name: str, rows: np.ndarray, comment: str = "") -> str:
    width = rows.shape[1]
    words = [f"0x{bytes(row[::-1].tolist()).hex().upper()}," for row in rows]
    step = 32 // width
    lines = ["    " + " ".join(words[at : at + step]) for at in range(0, len(words), step)]
    head = [f"/* {comment} */"] if comment else []
    head.append(f"TD_TABLE uint{8 * width}_t td_{name}[{len(rows)}] = {{")
    return "\n".join([*head, *lines, "};", ""])


def header() -> str:
    names = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
    tables = [table(f"grid_{name.lower()}", grid(name)) for name in names]
    tables.append(
        table("grid_iq1", 8 * grid("IQ1_S") % 256, "Signed, and 8 times ggml's -1, 0 and 1.")
    )

    bits = np.arange(256)[:, None] >> np.arange(8) & 1
    tables.append(table("bit_masks", 255 * bits, "Byte j is 0xFF where bit j of the index is set."))
    bits = bits[:128]
    bits[:, 7] = bits.sum(axis=1) % 2
    tables.append(table("even_masks", 255 * bits, "The same, with bit 7 making the count even."))
    return "\n".join([HEAD, *tables, "// clang-format on", ""])


if __name__ == "__main__":
    print(header(), end="")
