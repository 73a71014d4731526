"""What one rank has on one GPU: streams, a workspace and pinned memory."""

import itertools
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from aiocoll_transports.devices.cuda import kernels
from aiocoll_transports.devices.cuda.arena import WIDE_LOAD, Arena, Region
from aiocoll_transports.devices.cuda.driver import free_after, load, using
from aiocoll_transports.devices.cuda.modules import Once
from aiocoll_transports.devices.cuda.sharing import Workspace
from aiocoll_transports.devices.cuda.streams import Stream
from aiocoll_transports.devices.memory import Array, DeviceArray, Origin, PinnedArray
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.extents import declare_lasting

_THREADS_PER_BLOCK, _BLOCKS_PER_MULTIPROCESSOR = 256, 8


class Gpu:
    """Until it has `started`, it has no room. Methods that take a stream only add work to it."""

    def __init__(self, index: int, stream_count: int, workspace_size: int) -> None:
        self.index, self.started = index, False
        self.workspace, self.pinned = Arena(0, 0, Origin(index)), Arena(0, 0, None)
        self._stream_count, self._workspace_size = stream_count, workspace_size
        self._starting: Once[Workspace] = Once()

    def start(self) -> Future[Workspace]:
        """Import CuPy, and make the streams, the workspace, which it returns, and as much pinned memory."""
        return self._starting.submit(self._start)

    def _start(self) -> Workspace:
        runtime = self.runtime = load().cuda.runtime
        with using(self.index):
            self.streams = [Stream(self.index) for _ in range(self._stream_count)]
            self.multiprocessors: int = runtime.deviceGetAttribute(
                runtime.cudaDevAttrMultiProcessorCount, self.index
            )
        self.next_stream = itertools.cycle(self.streams).__next__
        workspace = Workspace(self.index, self._workspace_size)
        self.workspace, self.pinned = workspace, self.allocate_pinned(workspace.nbytes)
        self.started = True
        return workspace

    def allocate_pinned(self, nbytes: int) -> Arena:
        runtime = self.runtime
        with using(self.index):
            flags = runtime.hostAllocPortable | runtime.hostAllocMapped
            arena = Arena(runtime.hostAlloc(nbytes, flags), nbytes, None)
        free_after(arena, self.index, partial(runtime.freeHost, arena.address))
        declare_lasting(arena, arena.address, nbytes, shared=False)
        return arena

    def reaches(self, array: Array) -> bool:
        """Whether a kernel here should take `array` as it lies. Peer access may not cover a caller's pool."""
        if type(array) is not DeviceArray:
            return type(array) is PinnedArray
        origin = array.origin
        return origin.device == self.index and origin.beyond is None and not origin.is_far

    # Work that blocks

    def copy_and_wait(self, target: Array, source: Array) -> None:
        stream = self.next_stream()
        with using(self.index):
            self.copy(stream, target, source)
            event = stream.record()
        event.block()
        event.check()

    def read(self, array: DeviceArray) -> Array:
        """A contiguous copy on the host."""
        low, high = byte_bounds(array)
        raw = np.empty(high - low, np.uint8)
        self.copy_and_wait(raw, Region(low, len(raw), array.origin).array(0, raw.dtype, raw.shape))
        laid_out = np.ndarray(array.shape, array.dtype, raw, address_of(array) - low, array.strides)
        return np.ascontiguousarray(laid_out)

    # Work on a stream, with this device current

    def copy(self, stream: Stream, target: Array, source: Array) -> None:
        """Between contiguous arrays anywhere. It blocks if one is in pageable memory."""
        to, of, runtime = address_of(target), address_of(source), self.runtime
        if type(target) is DeviceArray and type(source) is DeviceArray:
            here, (device, _, beyond, _) = target.origin.device, source.origin
            if here != (there := device if beyond is None else beyond):
                runtime.memcpyPeerAsync(to, here, of, there, target.nbytes, stream.ptr)
                return
        runtime.memcpyAsync(to, of, target.nbytes, runtime.memcpyDefault, stream.ptr)

    def copy_strided(self, stream: Stream, module: Any, target: Array, source: Array) -> None:
        for name, count, arguments in kernels.strided_copies(target, source):
            self._launch(stream, module[name], count, arguments)

    def reduce(
        self, stream: Stream, module: Any, op: str, out: Array, mirror: Array | None, a: Array, b: Array
    ) -> None:
        """Set `out`, and `mirror` if there is one, to the reduction of `a` and `b`."""
        arguments = *map(_pointer, (out, mirror, a, b)), np.uint64(out.size)
        self._launch(stream, module[f"reduce_{op}"], out.nbytes // WIDE_LOAD, arguments)

    def divide(self, stream: Stream, module: Any, array: Array, n: int) -> None:
        arguments = _pointer(array), np.float64(n), np.uint64(array.size)
        self._launch(stream, module["divide"], array.nbytes // WIDE_LOAD, arguments)

    def convert(self, stream: Stream, module: Any, target: Array, source: Array) -> None:
        name = "to_float32" if target.itemsize > source.itemsize else "from_float32"
        arguments = _pointer(target), _pointer(source), np.uint64(target.size)
        self._launch(stream, module[name], target.size, arguments)

    def _launch(self, stream: Stream, function: Any, threads: int, arguments: tuple[Any, ...]) -> None:
        blocks = min(threads // _THREADS_PER_BLOCK + 1, self.multiprocessors * _BLOCKS_PER_MULTIPROCESSOR)
        function((blocks,), (_THREADS_PER_BLOCK,), arguments, stream=stream)


def _pointer(array: Array | None) -> np.uint64:
    return np.uint64(0 if array is None else address_of(array))
