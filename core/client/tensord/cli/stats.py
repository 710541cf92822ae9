"""tensorctl stats: a row for each tensor, or one tensor with its histogram."""

import math
from argparse import Namespace
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from ..transport import Server
from .arguments import open_source, refuse
from .output import Row, counted, failure, figure, indices, show, table

FIGURES, COUNTS = ("min", "max", "mean", "std"), ("zeros", "nan", "inf")
BINS_PER_BAR, BAR_WIDTH = 4, 40  # 16 bars fit a screen, with the figures above them


def _row(tensor: Any) -> Row:
    start = [tensor["name"], f"{tensor['count']:d}"]
    if "error" in tensor:
        return [*start, failure(tensor)]
    return [*start, *(figure(tensor[f]) for f in FIGURES), *(f"{tensor[c]:d}" for c in COUNTS)]


def _describe_model(answer: Any) -> Iterator[str]:
    tensors = answer["tensors"]
    headings = [f">{field.upper()}" for field in ("count", *FIGURES, *COUNTS)]
    yield from table(["TENSOR", *headings], map(_row, tensors))
    nonfinite = sum(bool(tensor["nan"] or tensor["inf"]) for tensor in tensors)
    yield f"{counted(len(tensors), 'tensor')}, {nonfinite} with a NaN or an infinity"


def _bars(edges: list[float], counts: list[int]) -> Iterator[Row]:
    sums = {at: sum(counts[at : at + BINS_PER_BAR]) for at in range(0, len(counts), BINS_PER_BAR)}
    for at, count in sums.items():
        bar = "#" * math.ceil(BAR_WIDTH * count / max(1, *sums.values()))  # up, to show outliers
        yield [figure(edges[at]), figure(edges[at + BINS_PER_BAR]), f"{count:d}", bar]


def _describe_tensor(answer: Any) -> Iterator[str]:
    fields = {"count": f"{answer['count']:d}"}
    fields |= {field: figure(answer[field], 7) for field in FIGURES}
    fields |= {field: f"{answer[field]:d}" for field in COUNTS}
    if answer["first_nonfinite"] is not None:
        fields["first nonfinite"] = indices(answer["first_nonfinite"])
    fields["sha256"] = answer["sha256"] or "-"
    yield from (f"{field:{max(map(len, fields))}}  {value}" for field, value in fields.items())
    if bars := list(_bars(answer["histogram"]["edges"], answer["histogram"]["counts"])):
        yield ""
        yield from table([">FROM", ">TO", ">COUNT", ""], bars)


def run(server: Server, name: str, args: Namespace) -> bool:
    query: dict[str, object]
    if args.tensor is None:
        refuse(args, ["slice", "rows"], "needs a TENSOR after the URL")
        route, query, describe = "stats", {"match": args.match}, _describe_model
    else:
        refuse(args, ["match"], "takes the place of a TENSOR; give only one of them")
        route, describe = f"stats/{quote(args.tensor, safe='')}", _describe_tensor
        query = {"slice": args.slice, "rows": args.rows}
    show(open_source(server, name, args).json(route, query, is_slow=True), describe, args.json)
    return True
