"""tensorctl check: the lines, the summary and the exit status of `tensord check`, from afar."""

import re
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from ..errors import Error
from ..source import model_path
from ..transport import Server
from .arguments import refuse
from .output import counted, figure, indices, log, print_json, print_lines, reading_answer, show

# A model that is being written, or has gone since it was listed, must not hide those after it.
ERRORS_OF_ONE_MODEL = ("model_changed", "model_not_found", "io_error")


def _finding(tensor: Any) -> str:
    if "error" in tensor:
        verdict = "broken" if tensor["fault"] else "read, but not decoded"
        return f"{verdict}: {tensor['error']['message']}"
    parts = []
    counts = {"NaN": tensor["nan"], "infinite": tensor["inf"]}
    if nonfinite := "".join(f"{count:d} {what}, " for what, count in counts.items() if count):
        parts.append(f"{nonfinite}the first at {indices(tensor['first_nonfinite'])}")
    if overflows := tensor["f16_overflow"]:
        largest = figure(tensor["max_abs"], 6)
        parts.append(f"{overflows:d} would overflow f16, with magnitudes up to {largest}")
    return "; ".join(parts)


def _verdict(model: Any) -> str:
    faults = sum(tensor["fault"] for tensor in model["tensors"])
    read, undecoded = counted(model["tensors_read"], "tensor"), len(model["tensors"]) - faults
    if model["status"] == "error":
        return f"broken: {model['error']['message']}"
    verdict = f"ok, {read}" if model["status"] == "ok" else f"faults in {faults} of {read}"
    return f"{verdict} ({undecoded} not decoded)" if undecoded else verdict


def _describe(model: Any) -> Iterator[str]:
    yield from (f"{model['id']}: {t['name']}: {_finding(t)}" for t in model["tensors"])
    yield from (f"{model['id']}: warning: {warning}" for warning in model["warnings"])
    yield f"{model['id']}: {_verdict(model)}"


def _natural_key(name: str) -> tuple[list[tuple[str, int]], str]:
    """Numbers compare by value, so that step-9 comes before step-10."""
    pieces = re.findall(r"([0-9]+)|(.)", name, re.DOTALL)
    return [("0", int(number)) if number else (other, 0) for number, other in pieces], name


def _check(server: Server, name: str, revision: str | None = None) -> Any:
    # Not through a Source, which refuses a broken model.
    return server.json(f"{model_path(name)}/check", {"revision": revision}, is_slow=True)


def _check_listed(server: Server, name: str) -> Any:
    try:
        return _check(server, name)
    except Error as error:
        if error.code not in ERRORS_OF_ONE_MODEL:
            raise
        nothing = {"id": name, "tensors": [], "status": "error", "tensors_read": 0, "warnings": []}
        return nothing | {"error": {"code": error.code, "message": error.message}}


def _check_server(server: Server, as_json: bool) -> list[Any]:
    listing = server.json("/models")
    with reading_answer():
        names = sorted((model["id"] for model in listing["models"]), key=_natural_key)
    models = []
    for name in names:
        models.append(_check_listed(server, name))
        with reading_answer():
            lines = list(_describe(models[-1]))
        if not as_json:
            print_lines(lines)
    return models


def run(server: Server, name: str, args: Namespace) -> bool:
    if name:
        models = [_check(server, name, args.revision)]
        show(models[0], _describe, args.json)
    else:
        refuse(args, ["revision"], f"needs a model, as in {server.url}/models/ID")
        models = _check_server(server, args.json)

    faulty = [model["id"] for model in models if model["status"] != "ok"]
    if args.json and not name:
        first = faulty[0] if faulty else None
        print_json({"models": models, "faulty_models": len(faulty), "first_faulty": first})
    if not models:
        log("nothing was checked: the daemon serves no model")
    elif faulty:
        noun = "model" if len(models) == 1 else "models"
        log(f"found faults in {len(faulty)} of {len(models)} {noun}; the first is {faulty[0]}")
    elif len(models) > 1 and not args.json:
        tensors = sum(model["tensors_read"] for model in models)
        log(f"all {len(models)} models are ok, with {tensors} tensors")
    return bool(models) and not faulty
