"""Each rank opens the model by itself, so one may meet a newer revision than another."""

from collections.abc import Sequence

from ..errors import Error
from ..source import Source

Pin = dict[str, str]  # revisions by id


def pin_of(source: Source) -> Pin:
    summaries = [source.summary, *(adapter for adapter, _ in source.adapters)]
    return {summary["id"]: summary["revision"] for summary in summaries}


def check_one_revision(pins: Sequence[Pin]) -> None:
    seen: Pin = {}
    for pin in pins:
        for name, revision in pin.items():
            if seen.setdefault(name, revision) != revision:
                raise Error(
                    "model_changed",
                    f"{name!r} was opened at two revisions; start over, and if there are replicas, "
                    "give them --etag portable",
                )
