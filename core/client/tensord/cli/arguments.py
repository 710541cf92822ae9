"""The command line, and the server and the model that it names."""

import itertools
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ..errors import Error
from ..fetcher import default_connections
from ..source import Source
from ..transport import DEFAULT_TIMEOUT, Server

MAX_CONNECTIONS = 64
MAX_TIMEOUT = 1_000_000
MODEL_URL = "a model, as in http://host:8470/models/ID"
ANY_URL = f"a server, as in http://host:8470, or {MODEL_URL}"
FORM_FLAGS = ("strip_prefix", "names", "lora", "lora_scale")


def wrong_usage(message: str) -> Error:
    return Error("invalid_parameter", message)


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise wrong_usage(f"{message}; see {self.prog} --help")


def _text(word: str) -> str:
    try:
        word.encode()
    except UnicodeError:
        raise ArgumentTypeError("it must be UTF-8") from None
    return word


def _seconds(word: str) -> float:
    if word.replace(".", "", 1).isdecimal() and 0 < float(word) <= MAX_TIMEOUT:
        return float(word)
    raise ArgumentTypeError(f"give seconds, above 0 and up to {MAX_TIMEOUT}")


def _connections(word: str) -> int:
    if word.isdecimal() and 1 <= int(word) <= MAX_CONNECTIONS:
        return int(word)
    raise ArgumentTypeError(f"give a number from 1 to {MAX_CONNECTIONS}")


def _refuse_token(_: str) -> NoReturn:
    raise ArgumentTypeError("other users could read it here; use TENSORD_TOKEN or --token-file")


def _add_common(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON")
    add("--revision", metavar="R", type=_text, help="fail unless the model has this revision")
    add = parser.add_argument_group("the connection").add_argument
    add("--token-file", metavar="FILE", help="the token; without this, TENSORD_TOKEN has it")
    add("--token", type=_refuse_token, help=SUPPRESS)  # an unknown flag's value would be echoed
    add("--ca-file", metavar="FILE", help="trust these certificates, and not the system's")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=DEFAULT_TIMEOUT,
        help="give up after this long without progress (default: %(default)g)",
    )


def _add_form(parser: ArgumentParser) -> None:
    parser.add_argument("--match", metavar="GLOB", type=_text, help="only the names that match")
    add = parser.add_argument_group("the model in another form").add_argument
    add("--strip-prefix", metavar="P", type=_text, help="the tensors that begin with P, without it")
    add("--names", metavar="transformers", type=_text, help="as transformers saves the tensors")
    add("--lora", metavar="ID", type=_text, action="append", help="merge this adapter in; repeats")
    add("--lora-scale", metavar="X", type=float, action="append", help="for each --lora, in order")


def _add_get(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("out", metavar="OUT", help="the file to write, which ends in .safetensors or .bpk")
    add("--dtype", metavar="D", type=_text, help="convert floats to f32, f16, bf16 or f64")
    add("--shard", metavar="R/N", type=_text, help="only rank R, from 0, of N")
    add("--plan", metavar="llama", type=_text, help="the rule that cuts tensors for --shard")
    add("--split", metavar="GLOB:AXIS", type=_text, action="append", help="cut these so; repeats")
    add("--force", action="store_true", help="replace OUT if it exists")
    add(
        "--connections",
        metavar="N",
        type=_connections,
        default=default_connections(),
        help="fetch this many pieces at once (default: %(default)s)",
    )


def _add_stats(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("tensor", metavar="TENSOR", type=_text, nargs="?", help="only this one, with a histogram")
    add("--slice", metavar="0:16,:", type=_text, help="only this part of TENSOR")
    add("--rows", metavar="5,9,2", type=_text, help="only these rows of TENSOR")


def _add_diff(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("other", metavar="OTHER", type=_text, help="the id or URL of a model on the same daemon")


_COMMANDS = {
    "ls": ("list a server's models, or a model's tensors", ANY_URL, [_add_form]),
    "get": (
        "download a model as one file; run it again to resume",
        MODEL_URL,
        [_add_get, _add_form],
    ),
    "stats": ("show the range, mean and spread of tensors", MODEL_URL, [_add_stats, _add_form]),
    "diff": ("show how far each tensor is from another model's", MODEL_URL, [_add_diff, _add_form]),
    "check": ("have every tensor read, and report NaNs and damage", ANY_URL, []),
}


def parse(words: Sequence[str]) -> Namespace:
    top = _Parser("tensorctl", description="Works with the models of a tensord daemon.")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (purpose, url, additions) in _COMMANDS.items():
        parser = commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        parser.add_argument("url", metavar="URL", type=_text, help=url)
        for add in [*additions, _add_common]:
            add(parser)
    if words and words[0] in _COMMANDS:  # only so may an optional TENSOR follow a flag
        return commands.choices[words[0]].parse_intermixed_args(
            words[1:], Namespace(command=words[0])
        )
    return top.parse_args(words[:1])  # which ends in help or an error


def refuse(args: Namespace, flags: Sequence[str], reason: str) -> None:
    """Fails if one of these was given, where it would have no effect."""
    for flag in flags:
        if getattr(args, flag) is not None:
            raise wrong_usage(f"--{flag.replace('_', '-')} {reason}")


def _read_token(path: str) -> str:
    """The first one, so that the daemon's own token file will do."""
    try:
        lines = Path(path).read_text("ascii", errors="replace").splitlines()
    except OSError as error:
        raise wrong_usage(f"cannot read {path}: {error.strerror}; check --token-file") from None
    for words in map(str.split, lines):
        if words and not words[0].startswith("#"):
            return words[0]
    raise wrong_usage(f"{path} holds no token; put one on a line of its own")


def connect(root: str, args: Namespace) -> Server:
    token = None if args.token_file is None else _read_token(args.token_file)
    return Server(root, token, args.ca_file or True, args.timeout)


def open_source(server: Server, name: str, args: Namespace) -> Source:
    adapters: list[str] = args.lora or []
    scales: list[float] = args.lora_scale or []
    if len(scales) > len(adapters):
        raise wrong_usage(
            "there are more scales than adapters; give a --lora for each --lora-scale"
        )
    return Source(
        server,
        name,
        revision=args.revision,
        names=args.names,
        lora=list(zip(adapters, itertools.chain(scales, itertools.repeat(1.0)), strict=False)),
        strip_prefix=args.strip_prefix,
    )
