"""Seeds for fuzz_recipe.c: a recipe of each family of schemes, in the encoding that it reads."""

import sys
from pathlib import Path

U8, I8, I32, F16, BF16, F32, E4M3, F4, Q4_K = 2, 3, 7, 10, 11, 12, 15, 19, 32
STREAM, WHOLE_WORDS, HIGH_FIRST, AWQ, AWQ_ROWS, TILES = range(6)
TRANSPOSED, WORDS_TRANSPOSED, WHOLE = 1, 2, -1


def number(value):
    if value == WHOLE:
        return b"\xff"
    return bytes([value]) if value < 253 else b"\xfd" + value.to_bytes(2, "big")


def plane(bits, spans=(1, 1), dtype=0, packing=STREAM, flags=0, line=4096):
    sizes = b"".join(map(number, (bits, *spans, line)))
    return sizes + bytes([dtype, packing, flags]) + number(WHOLE)


def recipe(planes, dtype=0, last_step=0, divides=0):
    """`planes` is by td_plane_id. The weight is 200 by 512."""
    head = bytes([BF16, dtype]) + b"".join(map(number, (200, 512, 200)))
    head += bytes([1, 9, last_step, divides, sum(1 << at for at in planes)])
    return head + b"".join(planes.values()) + bytes([123, 37, 200, 9])


GROUP, ALL = (1, 32), (WHOLE, WHOLE)
SEEDS = {
    "blocks": recipe({}, Q4_K),
    "fp8": recipe({0: plane(8, dtype=E4M3), 1: plane(32, (128, 128), F32)}, divides=1),
    "gptq": recipe(
        {
            0: plane(3, flags=WORDS_TRANSPOSED),
            1: plane(16, GROUP, F16, flags=TRANSPOSED),
            2: plane(3, GROUP, flags=TRANSPOSED),
            5: plane(32, (WHOLE, 1), I32),
        }
    ),
    "awq": recipe(
        {
            0: plane(32, (8, 1), 0, AWQ_ROWS, WORDS_TRANSPOSED),
            1: plane(16, GROUP, F16, flags=TRANSPOSED),
            2: plane(4, GROUP, 0, AWQ, TRANSPOSED),
            4: plane(16, (WHOLE, 1), F16),
        },
        last_step=2,
    ),
    "nf4": recipe(
        {
            0: plane(4, packing=HIGH_FIRST),
            1: plane(8, GROUP, U8),
            4: plane(32, (1, 128), F32),
            6: plane(16 * 32, ALL, F32, line=16 * 4),
            7: plane(256 * 32, ALL, F32, line=256 * 4),
        }
    ),
    "nvfp4": recipe(
        {0: plane(4, dtype=F4), 1: plane(8, (1, 16), E4M3, TILES), 4: plane(32, ALL, F32)},
        last_step=1,
    ),
    "affine": recipe(
        {
            0: plane(5, packing=WHOLE_WORDS),
            1: plane(16, GROUP, BF16),
            2: plane(8, GROUP, I8),
            3: plane(16, GROUP, BF16),
        }
    ),
}

folder = Path(sys.argv[1], "recipe")
folder.mkdir(parents=True, exist_ok=True)
for name, seed in SEEDS.items():
    (folder / name).write_bytes(seed)
