"""The command `tensorctl`. Here every way of ending becomes an exit status and at most one line."""

import re
import signal
import sys
from collections.abc import Sequence

from ..errors import Error
from ..source import split_url
from . import check, diff, get, ls, stats
from .arguments import connect, parse
from .output import log

COMMANDS = {"ls": ls.run, "get": get.run, "stats": stats.run, "diff": diff.run, "check": check.run}
FAILED, WRONG_USAGE, SIGNALLED = 1, 2, 128

# The daemon and the library name their cures by parameter, where a user of the command has flags.
FLAGS = {"token": "--token-file", "verify": "--ca-file"} | {
    name: "--" + name.replace("_", "-")
    for name in ("dtype", "match", "shard", "plan", "split", "strip_prefix", "names", "lora")
    + ("lora_scale", "slice", "rows", "revision", "timeout")
}
PARAMETER = re.compile(rf"(?<!\S)({'|'.join(FLAGS)})=(?=([^\s,;]?))")


def _in_flags(message: str) -> str:
    return PARAMETER.sub(lambda found: FLAGS[found[1]] + (" " if found[2] else ""), message)


def main(words: Sequence[str] | None = None) -> int:
    try:
        args = parse(sys.argv[1:] if words is None else words)
        root, name = split_url(args.url)
        with connect(root, args) as server:
            is_success = COMMANDS[args.command](server, name, args)
        return 0 if is_success else FAILED
    except Error as error:
        log(_in_flags(str(error)))
        return WRONG_USAGE if error.code == "invalid_parameter" else FAILED
    except BrokenPipeError:  # as in `| head`, which has what it wanted
        return SIGNALLED + signal.SIGPIPE
    except KeyboardInterrupt as interrupt:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second one must not raise again
        log(str(interrupt) or "interrupted")
        return SIGNALLED + signal.SIGINT
