"""tensorctl ls: a server's models, or a model's tensors."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ..progress import size_text
from ..transport import Server
from .arguments import FORM_FLAGS, open_source, refuse
from .output import Row, counted, failure, indices, quantity, show, table


def _model_row(model: Any) -> Row:
    start = [model["id"], model["format"] or "-"]
    if model["status"] != "ok":
        return [*start, failure(model)]
    sizes = [f"{model['tensor_count']:d}", quantity(model["parameters"]), size_text(model["bytes"])]
    return [*start, model["kind"], *sizes, " ".join(model["dtypes"])]


def _describe_models(answer: Any) -> Iterator[str]:
    headings = ["MODEL", "FORMAT", "KIND", ">TENSORS", ">PARAMETERS", ">SIZE", "DTYPES"]
    yield from table(headings, map(_model_row, answer["models"]))
    yield counted(len(answer["models"]), "model")


def _describe_tensors(answer: Any) -> Iterator[str]:
    tensors = answer["tensors"]
    yield from table(
        ["TENSOR", "DTYPE", "SHAPE", ">SIZE"],
        ([t["name"], t["dtype"], indices(t["shape"]), size_text(t["bytes"])] for t in tensors),
    )
    elements, size = (sum(tensor[field] for tensor in tensors) for field in ("elements", "bytes"))
    yield f"{counted(len(tensors), 'tensor')}, {quantity(elements)} elements, {size_text(size)}"


def run(server: Server, name: str, args: Namespace) -> bool:
    query = {"match": args.match}
    if name:
        show(open_source(server, name, args).json("tensors", query), _describe_tensors, args.json)
    else:
        refuse(args, ["revision", *FORM_FLAGS], f"needs a model, as in {server.url}/models/ID")
        show(server.json("/models", query), _describe_models, args.json)
    return True
