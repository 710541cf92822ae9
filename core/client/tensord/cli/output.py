"""Everything that the command prints. Whatever a terminal would act on is escaped here."""

import contextlib
import json
import os
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TextIO

from ..errors import Error, bad_response, printable

MAX_PADDED_WIDTH = 100  # one very long name must not push every row off the screen

Row = Sequence[str]


def _write(stream: TextIO, lines: Iterable[str]) -> None:
    """Unbuffered, since Python would try a failed buffer again as it exits, and complain."""
    text = "".join(f"{printable(line)}\n" for line in lines)
    rest = memoryview(text.encode(stream.encoding, "backslashreplace"))
    while rest:
        rest = rest[os.write(stream.fileno(), rest) :]


def log(message: str) -> None:
    if sys.stderr:
        with contextlib.suppress(OSError):
            _write(sys.stderr, [f"tensorctl: {message}"])


def print_lines(lines: Iterable[str]) -> None:
    try:
        if sys.stdout:
            _write(sys.stdout, lines)
    except BrokenPipeError:
        raise
    except OSError as error:
        message = f"cannot write to standard output: {error.strerror}; send it elsewhere"
        raise Error("io_error", message) from None


def print_json(value: object) -> None:
    print_lines([json.dumps(value)])


@contextlib.contextmanager
def reading_answer() -> Iterator[None]:
    """Inside it, code may take an answer to be as the API describes it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise bad_response("an answer lacks a field, or has one of another type") from None


def show(answer: Any, describe: Callable[[Any], Iterable[str]], as_json: bool) -> None:
    with reading_answer():  # for JSON too, so that a script never gets a stranger's answer
        lines = list(describe(answer))
    if as_json:
        print_json(answer)
    else:
        print_lines(lines)


# ---- Tables ----


def _width(text: str) -> int:
    """In a terminal's cells."""
    if text.isascii():
        return len(text)
    visible = (c for c in text if unicodedata.category(c) not in ("Mn", "Me"))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in visible)


def table(headings: Row, rows: Iterable[Row]) -> Iterator[str]:
    """A heading that begins with > aligns right. A short row's last cell runs over the rest."""
    body = [[printable(cell) for cell in row] for row in rows]
    if not body:
        return
    lines = [[heading.removeprefix(">") for heading in headings], *body]
    widths = [0] * len(headings)
    for line in lines:
        for column, cell in enumerate(line if len(line) == len(headings) else line[:-1]):
            widths[column] = max(widths[column], min(_width(cell), MAX_PADDED_WIDTH))
    for line in lines:
        cells = []
        for column, cell in enumerate(line):
            padding = " " * (widths[column] - _width(cell))
            is_overrun = column == len(line) - 1 < len(headings) - 1
            is_right = headings[column].startswith(">") and not is_overrun
            cells.append(padding + cell if is_right else cell + padding)
        yield "  ".join(cells).rstrip()


# ---- Cells ----


def counted(count: int, noun: str) -> str:
    return f"{count:d} {noun}{'' if count == 1 else 's'}"


def quantity(count: float) -> str:
    for unit in ("", "K", "M", "B"):
        if count < 999.95:
            return f"{count:.1f}{unit}" if unit else f"{count:.0f}"
        count /= 1000
    return f"{count:.1f}T"


def figure(value: float | str | None, digits: int = 4) -> str:
    """JSON has "inf" and "nan" as strings, and null for a figure that does not exist."""
    return "-" if value is None else f"{float(value):.{digits}g}"


def indices(values: Iterable[int]) -> str:
    return f"[{','.join(f'{value:d}' for value in values)}]"


def failure(entry: Any) -> str:
    return f"error: {entry['error']['message']}"
