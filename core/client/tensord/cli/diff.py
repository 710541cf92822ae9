"""tensorctl diff: how far each tensor is from that of another model on the same daemon."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ..source import split_url
from ..transport import Server
from .arguments import open_source, wrong_usage
from .output import Row, counted, failure, figure, show, table

HEADINGS = ["TENSOR", ">MAX ABS", ">RMSE", ">RELATIVE", ">COSINE", ">NONFINITE"]
UNPAIRED = {
    "shape_differs": "of another shape",
    "only_here": "only in the first model",
    "only_there": "only in the second model",
}


def _row(pair: Any) -> Row:
    if "error" in pair:
        return [pair["name"], failure(pair)]
    errors = [figure(pair[field]) for field in ("max_abs", "rmse", "relative_error")]
    cosine = "-" if pair["cosine"] is None else f"{float(pair['cosine']):.6f}"
    return [pair["name"], *errors, cosine, f"{pair['nonfinite']:d}"]


def _describe(answer: Any) -> Iterator[str]:
    pairs = answer["tensors"]
    unpaired = [[name, why] for field, why in UNPAIRED.items() for name in answer[field]]
    yield from table(HEADINGS, [*map(_row, pairs), *unpaired])

    counts = {
        "with differences": sum(bool(pair["max_abs"]) for pair in pairs),
        "with values that are not finite": sum(bool(pair["nonfinite"]) for pair in pairs),
        "not decoded": sum("error" in pair for pair in pairs),
    }
    found = ", ".join(f"{count} {what}" for what, count in counts.items() if count)
    parts = [f"{counted(len(pairs), 'pair')}, {found or 'all equal'}" if pairs else "no pairs"]
    parts += [f"{len(answer[field])} {why}" for field, why in UNPAIRED.items() if answer[field]]
    yield "; ".join(parts)


def _other_id(url: str, other: str) -> str:
    if "://" not in other:
        return other
    root, name = split_url(other)
    if root != split_url(url)[0] or not name:
        raise wrong_usage("OTHER must be a model on the daemon of URL, which does the comparing")
    return name


def run(server: Server, name: str, args: Namespace) -> bool:
    query = {"against": _other_id(args.url, args.other), "match": args.match}
    show(open_source(server, name, args).json("diff", query, is_slow=True), _describe, args.json)
    return True
