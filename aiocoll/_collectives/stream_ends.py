"""The two ends of `broadcast_stream`. At each, the task that iterates works beside the call's coroutine.

A stream is a run of batches: a manifest, a bucket of small arrays, and perhaps one large array. The root
sends whatever has gathered as soon as the batch before has gone, so fusing never waits for a slow source.
A barrier ends the call. A rank enters it only once its task has asked for more than there is, so the call
succeeds only if every rank has taken every array.
"""

import asyncio
import contextlib
import math
import mmap
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Generator, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from aiocoll._buffers import check_container, check_lasting, check_like, describe, made, view
from aiocoll._collectives import manifests
from aiocoll._collectives.arguments import Array, output_view
from aiocoll._collectives.manifests import BUCKET_BYTES, LARGEST_FUSED, Announced, Label, Manifest
from aiocoll._collectives.objects import share_bytes
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.spread import broadcast_array
from aiocoll._collectives.staging import copy, steps
from aiocoll._gpu.bridge import Bridge
from aiocoll._gpu.buffers import following_later
from aiocoll.algorithms import Group

Item: TypeAlias = tuple[str, Any]

# A receiver runs this far ahead of its task, or by one array if that is larger.
READ_AHEAD = 16 * 1024 * 1024
# What an array counts for beside its elements, so that empty ones cannot pile up either.
_OVERHEAD = 2 * manifests.MAX_NAME_BYTES
# A large array goes in parts, which bounds the copy that strides call for.
_LARGEST_PART = 16 * 1024 * 1024
_HUGE_PAGE = 2 * 1024 * 1024

_EXHAUSTED = object()


class StreamEnd(ABC):
    def __init__(self, planner: Planner, root: int, algorithm: object, cuda_stream: object) -> None:
        self._planner, self._root, self._algorithm = planner, root, algorithm
        self._following = following_later(cuda_stream)
        self._failed = False
        self._change: asyncio.Future[None] | None = None

    @abstractmethod
    async def take(self) -> Item | None:
        """The next item, for the task. None if there are no more, or the call has failed."""

    @abstractmethod
    async def _carry_batch(self, group: Group) -> bool:
        """Returns whether more follow."""

    async def run(self, group: Group) -> None:
        while await self._carry_batch(group):
            await group._breathe()
        await self._planner.choose("barrier", "auto", 0).run(group)

    def fail(self) -> None:
        self._failed = True
        self._notify()

    async def close(self) -> None:  # noqa: B027
        """Release what the task has used."""

    def _changed(self) -> asyncio.Future[None]:
        """Done when the task or the coroutine has done something that the other may be waiting for."""
        if self._change is None or self._change.done():
            self._change = asyncio.get_running_loop().create_future()
        return self._change

    async def _wait_for_task(self, group: Group) -> None:
        """Meanwhile a timeout on any rank names this one."""
        held_up, call = group._devices.comm.waiting_for_program, Bridge(group).call
        held_up.add(call)
        try:
            await group._wait_for(self._changed())
        finally:
            held_up.discard(call)

    def _notify(self) -> None:
        if self._change is not None and not self._change.done():
            self._change.set_result(None)

    async def _share_manifest(self, group: Group, encoded: bytes = b"") -> bytes:
        limit = manifests.MAX_MANIFEST_BYTES
        return await share_bytes(group, self._planner, encoded, self._root, limit, self._algorithm)

    async def _share(self, group: Group, array: Array) -> None:
        if array.nbytes:
            for (part,) in steps(array, nbytes=_LARGEST_PART):
                chosen = self._planner.choose("broadcast", self._algorithm, part.nbytes)
                await broadcast_array(group, chosen, part, self._root)


class _Batch:
    def __init__(self, bucket: Array) -> None:
        self.manifest = Manifest([])
        self.bucket, self.filled = bucket, 0
        self.alone: Array | None = None
        """Until it has been sent."""
        self._text = 0

    def add(self, name: bytes, array: Array) -> None:
        label = Label(name, describe(array.dtype, array.shape))
        if array.nbytes > LARGEST_FUSED or type(array) is not np.ndarray:  # or not in plain host memory
            self.manifest.alone, self.alone = label, array
            return
        if array.nbytes:
            np.copyto(np.ndarray(array.shape, array.dtype, self.bucket, self.filled), array)
        self.manifest.fused.append(label)
        self.filled += array.nbytes
        self._text += len(name) + len(label.description)

    def is_empty(self) -> bool:
        return not (self.manifest.fused or self.manifest.alone or self.manifest.last)

    def is_full(self) -> bool:
        return (
            self.filled > BUCKET_BYTES - LARGEST_FUSED
            or len(self.manifest.fused) == manifests.MOST_FUSED
            or self._text >= manifests.FULL_TEXT
        )


class StreamSender(StreamEnd):
    """An array has been copied or sent by the time the task gets it, so the source may reuse its memory."""

    def __init__(
        self, planner: Planner, root: int, algorithm: object, cuda_stream: object, items: object
    ) -> None:
        super().__init__(planner, root, algorithm, cuda_stream)
        if isinstance(items, Mapping):
            items = items.items()
        is_one = isinstance(items, str | bytes) or hasattr(items, "shape")
        if is_one or not isinstance(items, AsyncIterable | Iterable):
            check_container(items, "items", writable=False)
            raise _not_items(items, root)
        self._source = aiter(items) if isinstance(items, AsyncIterable) else iter(items)
        self._patience: asyncio.Timeout | None = None
        # One bucket fills while the other is sent.
        self._batch = _Batch(np.zeros(BUCKET_BYTES, np.uint8))
        self._spare_bucket: Array = np.zeros(BUCKET_BYTES, np.uint8)

    async def take(self) -> Item | None:
        item = None if self._failed else await self._pull()
        if self._failed:
            return None
        batch = self._batch
        if item is _EXHAUSTED:
            batch.manifest.last = True
            self._notify()
            return None
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise TypeError(f"items gave a {type(item).__name__} that is not a pair; give (name, array)")
        name, buffer = item
        with self._following():
            batch.add(manifests.encode_name(name), view(buffer, f"items[{name!r:.80}]", writable=False))
        self._notify()
        while not self._failed and (batch.alone is not None or (batch is self._batch and batch.is_full())):
            await self._changed()
        return None if self._failed else (name, buffer)

    def fail(self) -> None:
        super().fail()
        self._batch.alone = None
        if self._patience is not None:
            self._patience.reschedule(0)

    async def close(self) -> None:
        if isinstance(self._source, AsyncGenerator):
            await self._source.aclose()
        elif isinstance(self._source, Generator):
            self._source.close()

    async def _pull(self) -> object:
        if not isinstance(self._source, AsyncIterator):
            return next(self._source, _EXHAUSTED)
        try:
            # It has no deadline until the call fails: a source that is stuck must not hide that.
            async with asyncio.timeout(None) as self._patience:
                return await anext(self._source, _EXHAUSTED)
        except TimeoutError:
            if self._failed:
                return None
            raise
        finally:
            self._patience = None

    async def _carry_batch(self, group: Group) -> bool:
        while self._batch.is_empty():
            await self._wait_for_task(group)
        batch = self._batch
        self._batch, self._spare_bucket = _Batch(self._spare_bucket), batch.bucket
        if batch.alone is None:
            self._notify()
        await self._share_manifest(group, manifests.encode(batch.manifest))
        await self._share(group, batch.bucket[: batch.filled])
        if batch.alone is not None:
            await self._share(group, batch.alone)
            batch.alone = None
            self._notify()
        return not batch.manifest.last


def _not_items(items: object, root: int) -> TypeError:
    return TypeError(
        f"items is a {type(items).__name__} on the root, rank {root}; "
        "pass a dict of arrays, or an iterable or async iterable of (name, array)"
    )


class StreamReceiver(StreamEnd):
    def __init__(
        self, planner: Planner, root: int, algorithm: object, cuda_stream: object, out: object, like: object
    ) -> None:
        super().__init__(planner, root, algorithm, cuda_stream)
        if out is not None and not isinstance(out, Mapping):
            check_container(out, "out", writable=True)
            raise TypeError(f"out is a {type(out).__name__}; pass a dict of arrays by name, or none")
        self._out, self._kind = out, check_like(like)
        self._bucket = np.empty(BUCKET_BYTES, np.uint8)
        self._backlog: deque[tuple[Item, int]] = deque()
        self._backlog_bytes = 0
        self._all_came = self._all_taken = False

    async def take(self) -> Item | None:
        while not (self._backlog or self._all_came or self._failed):
            await self._changed()
        self._notify()
        if not self._backlog:
            self._all_taken = True
            return None
        item, cost = self._backlog.popleft()
        self._backlog_bytes -= cost
        return item

    def fail(self) -> None:
        super().fail()
        self._backlog.clear()

    async def _carry_batch(self, group: Group) -> bool:
        fused, alone, last = manifests.decode(await self._share_manifest(group))
        await self._share(group, self._bucket[: sum(array.nbytes for array in fused)])
        offset = 0
        for array in fused:
            await self._receive(group, array, offset)
            offset += array.nbytes
        if alone is not None:
            await self._receive(group, alone, None)
        if last:
            self._all_came = True
            self._notify()
            while not self._all_taken:
                await self._wait_for_task(group)
        return not last

    async def _receive(self, group: Group, array: Announced, offset: int | None) -> None:
        """Put `array` in the backlog once there is room: from `offset` in the bucket, or from the root."""
        cost = array.nbytes + _OVERHEAD
        while self._backlog and self._backlog_bytes + cost > READ_AHEAD:
            await self._wait_for_task(group)
        target, result = self._destination(array)
        if offset is None:
            await self._share(group, target)
        elif array.nbytes:
            await copy(group, target, np.ndarray(array.shape, target.dtype, self._bucket, offset))
        self._backlog.append(((array.name, made(result)), cost))
        self._backlog_bytes += cost
        self._notify()

    def _destination(self, array: Announced) -> tuple[Array, object]:
        if self._out is None:
            return self._kind.new(array.shape, array.dtype, _allocate)
        try:
            buffer = self._out[array.name]
        except KeyError:
            raise ValueError(
                f"out has no {array.name!r:.200}, which the root sends as "
                f"{describe(array.dtype, array.shape):.200}; add it, or pass no out"
            ) from None
        argument = f"out[{array.name!r:.200}]"
        with self._following():
            target = output_view(buffer, array.dtype, array.shape, argument)
            if type(self._out) is not dict:
                check_lasting([target], [self._out[array.name]], lambda _: argument)
        return target, buffer


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Large arrays start on a huge page. NumPy's do not, and paging in their ragged ends is slow."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _HUGE_PAGE:
        return np.empty(shape, dtype)
    memory = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):  # the kernel may have no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE, 0, start + nbytes)
    return np.ndarray(shape, dtype, memory, start)
