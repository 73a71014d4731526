"""Closes our descriptors in forked children, where they would hide the parent's death from its peers."""

import contextlib
import os
import weakref
from typing import Protocol, TypeVar


class Closable(Protocol):
    def close(self) -> object: ...


ClosableT = TypeVar("ClosableT", bound=Closable)

_registered: weakref.WeakValueDictionary[int, Closable] = weakref.WeakValueDictionary()


def close_in_children(resource: ClosableT) -> ClosableT:
    """Have forked children call `resource.close()`, and return `resource`, which is held weakly.

    That method must only drop descriptors: a shutdown or a call to the loop would reach the parent's
    connections and poller, which the child shares.
    """
    _registered[id(resource)] = resource
    return resource


def _close_all() -> None:
    for resource in list(_registered.values()):
        with contextlib.suppress(OSError):
            resource.close()
    _registered.clear()


os.register_at_fork(after_in_child=_close_all)
