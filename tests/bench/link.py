"""A loopback link that is as slow as a real network."""

import contextlib
import ctypes
import os
from collections.abc import Iterator

from support.programs import run

CLONE_NEWNET = 0x40000000


class NoLink(Exception):
    """This user may not make a network namespace."""


@contextlib.contextmanager
def slow_link(rate: str = "1gbit") -> Iterator[None]:
    """Moves this thread into a network namespace whose loopback is held to `rate`, as tc spells it.

    Start the daemon and its clients inside: the threads, processes and sockets that this thread
    makes there stay there. The namespace has no name, so it goes with the last of them.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(CLONE_NEWNET):
            reason = os.strerror(ctypes.get_errno())
            raise NoLink(f"cannot make a network namespace ({reason}); run this as root")
        try:
            run("ip", "link", "set", "lo", "up")
            run("tc", *f"qdisc add dev lo root tbf rate {rate} burst 1mb latency 50ms".split())
            yield
        finally:
            if libc.setns(outside.fileno(), CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot leave the network namespace")
