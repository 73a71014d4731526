"""Messages from and into scattered memory: `send_many`, `recv_many`, and `rows=`.

Rows of one array travel as the array that they would make together, so either end may use a plain buffer.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np

from aiocoll._buffers import check_lasting, describe, view
from aiocoll._collectives.arguments import Array, check_apart
from aiocoll._collectives.messages import (
    Message,
    check_destination,
    check_source,
    for_nobody,
    from_nobody,
    send_a_copy,
    signature_of,
)
from aiocoll._collectives.packing import views
from aiocoll._collectives.pieces import Pieces, first_repeated
from aiocoll._collectives.planner import Planner, abridged
from aiocoll._collectives.staging import copy, on_gpu
from aiocoll._collectives.wildcards import NOBODY
from aiocoll._engine.plans import Invocation
from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Group, Span


def send_rows(planner: Planner, buf: object, dst: object, rows: object) -> Invocation:
    blocks = _Blocks([view(buf, "buf", writable=False)], rows, lambda _: "buf")
    return blocks.send(planner, dst, blocks.signature_of_one())


def recv_rows(planner: Planner, buf: object, src: object, rows: object) -> Invocation:
    if buf is None:
        raise TypeError("rows= says where in buf the message goes, but buf is None; pass the array")
    blocks = _Blocks([view(buf, "buf", writable=True)], rows, lambda _: "buf")
    return blocks.receive(planner, src, blocks.signature_of_one(), buf)


def send_many(planner: Planner, arrays: object, dst: object, rows: object) -> Invocation:
    blocks = _Blocks(_views(arrays, writable=False), rows, _name)
    return blocks.send(planner, dst, blocks.signature_of_many())


def recv_many(planner: Planner, arrays: object, src: object, rows: object) -> Invocation:
    blocks = _Blocks(_views(arrays, writable=True), rows, _name)
    check_apart(blocks.pieces.arrays, _name)
    return blocks.receive(planner, src, blocks.signature_of_many(), arrays)


def _name(index: int) -> str:
    return f"arrays[{index}]"


def _views(arrays: Any, *, writable: bool) -> list[Array]:
    is_plain = type(arrays) in (list, tuple)
    if not is_plain and (
        isinstance(arrays, Mapping | str | bytes)
        or hasattr(arrays, "shape")
        or not isinstance(arrays, Iterable)
    ):
        raise TypeError(
            f"arrays is a {type(arrays).__name__}; pass a list of arrays, or for one array use send and recv"
        )
    buffers = list(arrays)
    found = views(buffers, writable, lambda at: view(buffers[at], _name(at), writable=writable))
    if writable and not is_plain and not isinstance(arrays, Iterator):
        check_lasting(found, arrays, _name)
    return found


def _check_rows(rows: Any) -> Array:
    indices = (
        np.asarray(rows) if isinstance(rows, list | tuple | range) else view(rows, "rows", writable=False)
    )
    if on_gpu(indices):
        raise TypeError("rows is on a GPU, but the host must read it; copy it to the host")
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise TypeError(
            f"rows is {describe(indices.dtype, indices.shape):.80}, not a list of row indices; "
            "pass integers along one axis, or for a mask np.flatnonzero(mask)"
        )
    return np.array(indices, np.int64)


class _Blocks:
    def __init__(self, arrays: list[Array], rows: object, name: Callable[[int], str]) -> None:
        self.rows = None if rows is None else _check_rows(rows)
        self.pieces = Pieces(arrays, self.rows, name)

    def signature_of_one(self) -> str:
        (array,) = self.pieces.arrays
        return signature_of(array.dtype, self._shape_of(array), "buf")

    def signature_of_many(self) -> str:
        runs = [(describe(first.dtype, self._shape_of(first)), count) for first, count in self.pieces.runs()]
        if len(runs) > 1:  # those that differ only in the rows that they leave out are one
            runs = [(text, sum(run[1] for run in same)) for text, same in groupby(runs, lambda run: run[0])]
        listed = ", ".join([text if count == 1 else f"{count} * {text}" for text, count in runs])
        return f"arrays ({abridged(listed)})"

    def send(self, planner: Planner, dst: object, signature: str) -> Invocation:
        peer = check_destination(dst, planner.size)
        return for_nobody(signature) if peer is NOBODY else Invocation(signature, self._send, peer)

    def receive(self, planner: Planner, src: object, signature: str, result: object) -> Invocation:
        peer = check_source(src, planner.size)
        if self.rows is not None and self.pieces.arrays and (row := first_repeated(self.rows)) is not None:
            raise ValueError(
                f"rows has {row} twice, so one of the rows received would be lost; name each once"
            )
        if peer is NOBODY:
            return from_nobody(result)
        return Invocation("", self._receive, peer, result, receives=True, expects=signature)

    def _shape_of(self, array: Array) -> tuple[int, ...]:
        return array.shape if self.rows is None else (len(self.rows), *array.shape[1:])

    async def _send(self, group: Group, dst: int) -> None:
        sent = self.pieces.send(group, dst) if self.pieces.is_direct else None
        await (send_a_copy(group, self._pack, dst) if sent is None else sent)

    async def _receive(self, group: Group, src: int | None, result: object) -> Message:
        if self.pieces.is_direct:
            await self.pieces.receive(group, src)
        else:
            packed = np.empty(self.pieces.nbytes, np.uint8)
            await group._take(src, Span.of(packed))
            await self._copy_each(group, self._places_in(packed))
        return Message(result, group._sender())

    async def _pack(self, group: Group) -> Span:
        packed = np.empty(self.pieces.nbytes, np.uint8)
        await self._copy_each(group, ((place, block) for block, place in self._places_in(packed)))
        return Span.of(packed)

    def _places_in(self, packed: Array) -> Iterator[tuple[Array, Array]]:
        """Each block, and a view of its bytes in `packed`."""
        start, rows = 0, None if self.rows is None else self.rows.tolist()
        for array in self.pieces.arrays:
            for block in [array] if rows is None else (array[row : row + 1] for row in rows):
                yield block, np.ndarray(block.shape, block.dtype, packed, start)
                start += block.nbytes

    async def _copy_each(self, group: Group, pairs: Iterable[tuple[Array, Array]]) -> None:
        if on_gpu(*self.pieces.arrays):
            await DeviceWork(group).all(copy(group, target, source) for target, source in pairs)
            return
        for target, source in pairs:
            await copy(group, target, source)
