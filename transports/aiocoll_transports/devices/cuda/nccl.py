"""NCCL among the GPUs of one process. Every call blocks, and releases the GIL, which CuPy's would not."""

import contextlib
import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import Future
from ctypes import c_size_t, c_void_p

from aiocoll_transports.devices.cuda.driver import current, preload, using
from aiocoll_transports.devices.cuda.gate import gate_of
from aiocoll_transports.devices.cuda.streams import Stream, StreamEvent
from aiocoll_transports.devices.cuda.turns import take_turn
from aiocoll_transports.devices.dtypes import type_name
from aiocoll_transports.devices.memory import Array
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.errors import DeviceError

# From nccl.h. Its min and max need not let a NaN win, so those stay with our kernels.
OPS = {"sum": 0, "prod": 1}
TYPES = {
    name: code
    for code, name in enumerate(
        ["int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "bfloat16"]
    )
}
_LIBRARY = "libnccl.so.2"


@functools.cache
def _library() -> ctypes.CDLL:
    for wheel in "nvidia-nccl-cu13", "nvidia-nccl-cu12":
        with contextlib.suppress(OSError):  # torch may have brought its own
            return ctypes.CDLL(_LIBRARY)
        preload(wheel, _LIBRARY)
    return ctypes.CDLL(_LIBRARY)


class Clique:
    """A communicator on each of some GPUs. The first is the root. It lasts as long as the process."""

    def __init__(self, devices: tuple[int, ...]) -> None:
        self._devices, self._communicators = devices, (c_void_p * len(devices))()
        self._used: set[tuple[str, int]] = set()
        try:
            self._nccl = _library()
        except OSError as error:
            raise DeviceError(
                f"cuda_nccl is set, but NCCL cannot be loaded ({error}); "
                "pip install nvidia-nccl-cu13 (or -cu12), or leave cuda_nccl out"
            ) from error
        self._nccl.ncclGetErrorString.restype = ctypes.c_char_p
        with self._gpus(loads=True):
            numbers = (ctypes.c_int * len(devices))(*devices)
            self._check(self._nccl.ncclCommInitAll(self._communicators, len(devices), numbers))

    def reduce(
        self, streams: Sequence[Stream], total: Array, sources: Sequence[Array], op: str
    ) -> list[StreamEvent]:
        kind = TYPES[type_name(total.dtype)]
        calls = [
            (_pointer(source), _pointer(total), c_size_t(total.size), kind, OPS[op]) for source in sources
        ]
        return self._launch(streams, "ncclReduce", calls, (f"{op} {kind}", total.nbytes))

    def broadcast(
        self, streams: Sequence[Stream], source: Array, targets: Sequence[Array]
    ) -> list[StreamEvent]:
        count, kind = c_size_t(source.nbytes), TYPES["uint8"]
        calls = [(_pointer(source), _pointer(target), count, kind) for target in targets]
        return self._launch(streams, "ncclBroadcast", calls, ("broadcast", source.nbytes))

    def _launch(
        self, streams: Sequence[Stream], name: str, calls: Sequence[Sequence[object]], work: tuple[str, int]
    ) -> list[StreamEvent]:
        # NCCL chooses a kernel and its connections by the call and its size, and sets them up on first use.
        nccl, variety = self._nccl, (work[0], work[1].bit_length())
        with self._gpus(loads=variety not in self._used):
            self._check(nccl.ncclGroupStart())
            statuses = [
                getattr(nccl, name)(*arguments, 0, c_void_p(communicator), c_void_p(stream.ptr))
                for arguments, communicator, stream in zip(calls, self._communicators, streams, strict=True)
            ]
            for status in [*statuses, nccl.ncclGroupEnd()]:
                self._check(status)
            self._used.add(variety)
            return [stream.record() for stream in streams]

    def _gpus(self, *, loads: bool) -> contextlib.ExitStack:
        with contextlib.ExitStack() as stack:
            launched: Future[None] = Future()
            stack.callback(launched.set_result, None)
            for device in sorted(self._devices):
                take_turn(device, launched).result()
            for device in self._devices:
                stack.enter_context(gate_of(device).closed() if loads else using(device))
            stack.enter_context(current(self._devices[0]))
            return stack.pop_all()

    def _check(self, status: int) -> None:
        if status:
            reason = self._nccl.ncclGetErrorString(status).decode()
            raise DeviceError(f"NCCL failed on GPUs {self._devices}: {reason}; NCCL_DEBUG=WARN tells more")


def _pointer(array: Array) -> c_void_p:
    return c_void_p(address_of(array))
