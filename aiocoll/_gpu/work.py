"""Copies and arithmetic between arrays of which some are on a GPU.

Two rules give all the order there is. Nothing is put on a stream before the caller's stream has passed the
call, so one late caller never holds up the streams that all calls share. And each step is awaited until the
device has done it, so the algorithm's own awaits order the device's work as they order the host's.
"""

from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import numpy as np

from aiocoll._gpu.bridge import Bridge, Latch
from aiocoll._gpu.runtime import GpuRuntime
from aiocoll._settings import Settings
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices import kernels as host_kernels
from aiocoll_transports.devices.cuda import kernels, modules
from aiocoll_transports.devices.cuda.arena import Arena
from aiocoll_transports.devices.cuda.driver import threads, using
from aiocoll_transports.devices.cuda.gate import Closed
from aiocoll_transports.devices.cuda.gpu import Gpu
from aiocoll_transports.devices.cuda.streams import Stream, StreamEvent
from aiocoll_transports.devices.memory import STEP_BYTES, Array, DeviceArray, PinnedArray, steps
from aiocoll_transports.devices.span import address_of

_T = TypeVar("_T")

# Starting more copies than this at once would hold up the loop.
_BATCH = 64


class Mirror(NamedTuple):
    """A second copy of what was just written at `address`, placed where its next send needs it."""

    address: int
    copy: Array


def part_size(settings: Settings, peers: int) -> int:
    """Bytes that move at a time: two parts each way for every peer fit the workspace."""
    return max(4096, settings.cuda_workspace_size // (4 * max(2, peers)))


class DeviceWork:
    def __init__(self, group: Group) -> None:
        self.group, self.bridge = group, Bridge(group)
        self.runtime: GpuRuntime = group._devices.runtime
        self.mirrors: dict[int, list[Mirror]] = self.bridge.shared.setdefault(Mirror, {})
        """By strand, those of its last receive."""

    @property
    def part_size(self) -> int:
        return part_size(self.runtime.settings, self.group.size - 1 if self.bridge.is_collective else 1)

    # Memory

    def gpu_of(self, *arrays: Array) -> Gpu:
        """That of the first array that is on one."""
        return self.runtime.gpu(next(a.origin.device for a in arrays if type(a) is DeviceArray))

    def scratch(self, like: Array, dtype: np.dtype[Any] | None = None, count: int | None = None) -> Array:
        """Room on the GPU of `like`. While the workspace has none, the host's memory serves."""
        room = self.gpu_of(like).workspace.take(like, dtype, count)
        return self.host_room(like, dtype, count) if room is None else room

    def host_room(self, like: Array, dtype: np.dtype[Any] | None = None, count: int | None = None) -> Array:
        """Pinned memory if there is any to spare, else pageable."""
        room = self.gpu_of(like).pinned.take(like, dtype, count) if type(like) is DeviceArray else None
        if room is None:
            return np.empty(like.shape if count is None else count, like.dtype if dtype is None else dtype)
        return room

    # Waiting

    async def prepare(self, *arrays: Array) -> None:
        """Wait until the caller's streams have come to the call, and the GPUs are set up."""
        for array in arrays:
            if type(array) is DeviceArray:
                if not (gpu := self.runtime.gpu(array.origin.device)).started:
                    await self.result(gpu.start())
                for event in array.origin.ready:
                    await self.reach(event)

    async def reach(self, event: StreamEvent, used: object = None) -> None:
        """Wait for `event`. If the device uses some memory until then, even a failed call waits."""
        if not event.settled():
            latch = self.bridge.latch(holds=used is not None)
            self.runtime.open_at(event, latch, used)
            await latch
        event.check()

    async def result(self, future: Future[_T], *, holds: bool = False) -> _T:
        """What a thread returns."""
        if not future.done():
            await self._latch_of(future, holds=holds)
        return future.result()

    def hold_until(self, future: Future[None]) -> None:
        """Keep the call from ending before that, even if it fails."""
        self._latch_of(future, holds=True)

    def _latch_of(self, future: Future[Any], *, holds: bool) -> Latch:
        latch, runtime = self.bridge.latch(holds=holds), self.runtime
        future.add_done_callback(lambda _: runtime.from_thread(latch.open))
        return latch

    async def functions(self, gpu: Gpu, module: kernels.Module) -> modules.Functions:
        return await self.result(modules.functions(gpu.index, module))

    async def call(self, gpu: Gpu, function: Callable[..., _T], *args: object) -> _T:
        """Call a function that uses CUDA, with `gpu` current, as soon as that would not block."""
        while True:
            try:
                with using(gpu.index, on_loop=True):
                    return function(*args)
            except Closed as closed:
                reopened = closed.reopened
            await self.result(reopened)

    async def all(self, coroutines: Iterable[Coroutine[Any, Any, object]]) -> None:
        for started in [self.bridge.spawn(coroutine) for coroutine in coroutines]:
            await started

    async def _run(self, gpu: Gpu, enqueue: Callable[..., None], *args: Any) -> None:
        def start() -> StreamEvent:
            stream = gpu.next_stream()
            try:
                enqueue(stream, *args)
            except Exception:
                # Some of it may be queued. A latch holds the call and `args` even though nobody awaits it.
                self.runtime.open_at(stream.record(), self.bridge.latch(holds=True), args)
                raise
            return stream.record()

        await self.reach(await self.call(gpu, start), args)

    async def prepare_to_write(self, target: Array, *sources: Array) -> None:
        """`prepare`, and drop the mirrors that writing to `target` makes stale."""
        await self.prepare(target, *sources)
        if type(target) is DeviceArray and any(self.mirrors.values()):
            low = address_of(target)
            for mirrors in self.mirrors.values():
                mirrors[:] = [
                    mirror
                    for mirror in mirrors
                    if target.flags.c_contiguous
                    and not -mirror.copy.nbytes < mirror.address - low < target.nbytes
                ]

    # Copies

    async def move(self, target: Array, source: Array) -> None:
        """Copy between arrays of one type and shape. Those on the host are contiguous."""
        if type(target) is not DeviceArray and type(source) is not DeviceArray:
            await self.group.local(Span.of(target), Span.of(source))
            return
        await self.prepare_to_write(target, source)
        if not target.nbytes:
            return
        gpu = self.gpu_of(target, source)
        if not (target.flags.c_contiguous and source.flags.c_contiguous):
            await self._move_strided(gpu, target, source)
        elif np.ndarray in (type(target), type(source)):
            await self.result(threads().submit(gpu.copy_and_wait, target, source), holds=True)
        elif (distance := abs(address_of(target) - address_of(source))) >= target.nbytes:
            await self._run(gpu, gpu.copy, target, source)
        elif distance:  # CUDA's copies may not overlap
            await self.move(between := self.scratch(source), source)
            await self.move(target, between)

    async def _move_strided(self, gpu: Gpu, target: Array, source: Array) -> None:
        if gpu.reaches(target) and gpu.reaches(source):
            module = await self.functions(gpu, kernels.COPIES)
            await self._run(gpu, gpu.copy_strided, module, target, source)
            return
        spare: Arena | None = None
        for to, piece in steps(target, source):
            between = gpu.pinned.take(piece)
            if between is None:
                if spare is None:
                    allocating = threads().submit(gpu.allocate_pinned, max(STEP_BYTES, piece.nbytes))
                    spare = await self.result(allocating)
                between = spare.array(0, piece.dtype, piece.shape)
            await self.move(between, piece)
            await self.move(to, between)

    async def move_direct(self, pairs: Iterable[tuple[Array, Array]]) -> list[tuple[Array, Array]]:
        """`move` the (target, source) pairs that a copy engine can take, in batches. Returns the others."""
        others = []
        batches: dict[Gpu, list[tuple[Array, Array]]] = {}
        for pair in pairs:
            if DeviceArray in map(type, pair) and all(map(_is_direct, pair)):
                await self.prepare_to_write(*pair)
                batches.setdefault(self.gpu_of(*pair), []).append(pair)
            else:
                others.append(pair)
        for gpu, batch in batches.items():
            for start in range(0, len(batch), _BATCH):
                await self._run(gpu, _copy_each, gpu, batch[start : start + _BATCH])
        return others

    async def on_host(self, array: Array) -> Array:
        """`array` if it is there, else a contiguous copy."""
        if type(array) is not DeviceArray:
            return array
        await self.prepare(array)
        await self.move(room := self.host_room(array), array)
        return room

    # Arithmetic, on contiguous arrays

    async def reduce(self, out: Array, a: Array, b: Array, mirror: Array | None = None) -> bool:
        """Set `out` to the reduction of `a` and `b`. Returns whether the same kernel has filled `mirror`."""
        await self.prepare_to_write(out, a, b)
        if not out.size:
            return False
        op = None if self.bridge.kernel is None else kernels.operations(out.dtype).get(self.bridge.kernel)
        gpu = self.gpu_of(out) if op and type(out) is DeviceArray else None
        if gpu and op and all(gpu.reaches(array) and kernels.is_aligned(array) for array in (out, a, b)):
            module = await self.functions(gpu, kernels.Module("reductions", out.dtype))
            await self._run(gpu, gpu.reduce, module, op, out, mirror, a, b)
            return mirror is not None
        for parts in steps(out, a, b, nbytes=self.part_size):
            if not (gpu and await self._reduce_nearby(gpu, *parts)):
                await self._reduce_on_host(*parts)
        return False

    async def _reduce_nearby(self, gpu: Gpu, out: Array, *operands: Array) -> bool:
        """Bring the operands to the GPU of `out` and reduce there, unless there is no room."""
        taken = [operand if gpu.reaches(operand) else gpu.workspace.take(out) for operand in operands]
        near = [array for array in taken if array is not None and kernels.is_aligned(array)]
        if len(near) < len(operands) or not kernels.is_aligned(out):
            return False
        await self.all(self.move(to, of) for to, of in zip(near, operands, strict=True) if to is not of)
        await self.reduce(out, *near)
        return True

    async def _reduce_on_host(self, out: Array, a: Array, b: Array) -> None:
        a, b = await self.on_host(a), await self.on_host(b)
        result = self.host_room(out) if type(out) is DeviceArray else out
        await self.group.local(Span.of(result), Span.of(a), Span.of(b))
        await self.move(out, result)

    async def divide(self, array: Array, n: int) -> None:
        await self.prepare_to_write(array)
        gpu = self.gpu_of(array)
        if not array.size:
            return
        if kernels.is_aligned(array):
            module = await self.functions(gpu, kernels.Module("reductions", array.dtype))
            await self._run(gpu, gpu.divide, module, array, n)
            return
        for (part,) in steps(array):
            host_kernels.divide(quotient := await self.on_host(part), n)
            await self.move(part, quotient)

    async def convert(self, target: Array, source: Array) -> bool:
        """Between a 16-bit float and float32, if a kernel can take both as they lie. Returns whether."""
        await self.prepare_to_write(target, source)
        gpu = self.gpu_of(target, source)
        if not all(_is_direct(a) and gpu.reaches(a) and kernels.is_aligned(a) for a in (target, source)):
            return False
        narrow = min(target.dtype, source.dtype, key=lambda dtype: dtype.itemsize)
        module = await self.functions(gpu, kernels.Module("reductions", narrow))
        await self._run(gpu, gpu.convert, module, target, source)
        return True


def _is_direct(array: Array) -> bool:
    """Whether a copy engine can take it without the host's help."""
    return type(array) in (DeviceArray, PinnedArray) and array.flags.c_contiguous


def _copy_each(stream: Stream, gpu: Gpu, pairs: list[tuple[Array, Array]]) -> None:
    for target, source in pairs:
        if target.nbytes:
            gpu.copy(stream, target, source)
