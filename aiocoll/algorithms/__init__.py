"""The algorithms, each a coroutine over a `Group`'s sends and receives."""

from aiocoll.algorithms._group import Group
from aiocoll_transports.devices.span import Span

__all__ = ["Group", "Span"]
