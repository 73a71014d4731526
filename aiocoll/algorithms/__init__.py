"""The algorithms, each a coroutine over a `Group`'s sends and receives. `register` adds one of yours."""

from aiocoll._engine.group import Group
from aiocoll.algorithms._registry import names, register
from aiocoll_transports.devices.span import Span

__all__ = ["Group", "Span", "names", "register"]
