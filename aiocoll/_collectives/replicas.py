"""`Replicas`: several equal buffers of one rank, in the place of one."""

from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

from aiocoll._buffers import describe, view
from aiocoll._collectives.arguments import Array, check_apart

Buffer = TypeVar("Buffer")


class Replicas(Generic[Buffer]):
    """Several buffers on one rank, to pass as `buf` to `allreduce`, `reduce_scatter` or `broadcast`.

    The buffers have one type and shape. They are reduced within the rank and then across ranks, and each gets
    the result. A broadcast sends the first of the root's buffers.
    """

    __slots__ = ("_buffers",)

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        if hasattr(buffers, "shape") or not isinstance(buffers, Iterable):
            raise TypeError(f"buffers is one {type(buffers).__name__}; pass a list, as in Replicas([a, b])")
        self._buffers = tuple(buffers)

    def __len__(self) -> int:
        return len(self._buffers)

    def __getitem__(self, index: int) -> Buffer:
        return self._buffers[index]

    def __iter__(self) -> Iterator[Buffer]:
        return iter(self._buffers)

    def __repr__(self) -> str:
        return f"Replicas({list(self._buffers)!r})"


def replica_views(buf: object, argument: str, *, writable: bool) -> list[Array]:
    """The arrays of a `Replicas`, or the one array of any other buffer."""
    if not isinstance(buf, Replicas):
        return [view(buf, argument, writable=writable)]
    arrays = [view(replica, f"{argument}[{index}]", writable=writable) for index, replica in enumerate(buf)]
    if not arrays:
        raise ValueError(f"{argument}=Replicas([]) is empty; give it at least one buffer")
    first = arrays[0]
    for index, array in enumerate(arrays):
        if array.dtype != first.dtype or array.shape != first.shape:
            raise (TypeError if array.dtype != first.dtype else ValueError)(
                f"{argument}[{index}] is {describe(array.dtype, array.shape):.200} but {argument}[0] is "
                f"{describe(first.dtype, first.shape):.200}; replicas have one type and shape, "
                "and separate arrays go to allreduce_many or broadcast_many"
            )
    if writable:
        check_apart(arrays, lambda index: f"{argument}[{index}]")
    return arrays
