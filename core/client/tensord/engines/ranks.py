"""Each rank opens the model by itself, so one may meet a newer revision than another."""

from collections.abc import Sequence

from ..errors import Error
from ..source import Source

Pin = dict[str, str]  # revisions by name


def pin_of(source: Source) -> Pin:
    """By the names that were asked for too, since a tag may move to a model with another id."""
    summaries = [source.summary, *(adapter for adapter, _ in source.adapters)]
    return {
        name: summary["revision"]
        for asked, summary in zip(source.asked_names, summaries, strict=True)
        for name in (summary["id"], asked)
    }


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
