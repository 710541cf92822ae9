"""A forked child, such as a DataLoader's worker, must not share its parent's sockets or locks."""

import os
import weakref


class ForkSafe:
    """Subclasses make their locks, sockets and threads in `_begin`, which a child calls again."""

    def __init__(self) -> None:
        self._begin()
        _living.add(self)

    def _begin(self) -> None:
        raise NotImplementedError


def _begin_again() -> None:
    for instance in _living:
        instance._begin()


_living: weakref.WeakSet[ForkSafe] = weakref.WeakSet()
os.register_at_fork(after_in_child=_begin_again)
