"""torch's CUDA tensors, streams and futures for the simulation, on which torch's own kernels cannot run.

A tensor is a host tensor over a second mapping of simulated device memory. These rules of torch's hold:

- An operation is queued on the thread's current stream, and runs a while later.
- One whose result the host needs synchronises that stream. No group's thread may do so.
- Memory that is freed is reused at once by the stream that allocated it, unless `record_stream` forbids it.
- Only a future with `devices` orders what its callbacks queue before whoever waits for it.
"""

import contextlib
import ctypes
import functools
import itertools
import mmap
import threading
import time
import weakref

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import machine
from aiocoll.blocking._portal import inside_a_portal
from machine import cupy

ARENA_SIZE = 256 * 2**20
KERNEL_SECONDS = 0.005
CYCLES_PER_SECOND = 2e9
aten, libcuda = torch.ops.aten, ctypes.CDLL("libcuda.so.1")


class _Current(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}


_current = _Current()


def _index(where):
    return _current.device if where is None else getattr(where, "index", where)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", _index(device))
        with cupy.cuda.Device(self.device.index):
            self.inner = machine.new_stream()
        self.cuda_stream = self.inner.ptr

    def synchronize(self):
        assert not inside_a_portal(), "a stream was synchronised on a group's thread"
        (event := Event()).record(self)
        event.inner.synchronize()

    def launch(self, kernel):
        """The stream sets one word when it gets here, and waits for a thread to set the next."""
        words, address = _two_words()

        def run():
            while not words[0]:
                time.sleep(0.0005)
            time.sleep(KERNEL_SECONDS)
            try:
                with torch.inference_mode():
                    kernel()
            finally:
                words[1] = 1

        cupy.cuda.runtime.memsetAsync(address, 1, 4, self.cuda_stream)
        libcuda.cuStreamWaitValue32_v2(ctypes.c_void_p(self.cuda_stream), ctypes.c_void_p(address + 4), 1, 0)
        threading.Thread(target=run, daemon=True).start()


_pinned = cupy.cuda.alloc_pinned_memory(2**20)
_offsets = itertools.count(0, 8)


def _two_words():
    words = np.frombuffer(_pinned, np.uint32, 2, offset := next(_offsets))
    words[:] = 0
    return words, _pinned.ptr + offset


class Event:
    cuda_event = 0

    def __init__(self, blocking=False):
        self.blocking = blocking

    def record(self, stream):
        with cupy.cuda.Device(stream.device.index):
            self.inner = stream.inner.record(cupy.cuda.Event(block=self.blocking))
        self.device, self.cuda_event = stream.device, self.inner.ptr


_default_stream = functools.cache(Stream)


def current_stream(device=None):
    return _current.streams.get(_index(device)) or _default_stream(_index(device))


def set_device(where):
    _current.device = _index(where)


def set_stream(chosen):
    set_device(chosen.device)
    _current.streams = _current.streams | {chosen.device.index: chosen}


@contextlib.contextmanager
def _restoring(change, *args):
    before = dict(vars(_current))
    change(*args)
    try:
        yield
    finally:
        vars(_current).update(before)


@contextlib.contextmanager
def graph(_):
    """Only whether the capture survives is modelled."""
    with _restoring(set_stream, capturing := Stream()):
        capturing.inner.begin_capture(cupy.cuda.runtime.streamCaptureModeGlobal)
        try:
            yield
        finally:
            cupy.cuda.runtime.streamEndCapture(capturing.cuda_stream)


class _Arena:
    """All the tensors' memory on one device. No address is given out twice."""

    def __init__(self, index):
        self.index, self.used, self.lock, self.recorded = index, 0, threading.Lock(), set()
        with cupy.cuda.Device(index):
            self.address, file = cupy.cuda.runtime.malloc(ARENA_SIZE), ctypes.c_int()
            extent = ctypes.c_void_p(self.address), ctypes.c_size_t(ARENA_SIZE)
            assert not libcuda.cuMemGetHandleForAddressRange(ctypes.byref(file), *extent, 1, 0)
        self.mapping = mmap.mmap(file.value, ARENA_SIZE)
        self.bytes = torch.frombuffer(self.mapping, dtype=torch.uint8)

    def allocate(self, nbytes):
        nbytes += 512 - nbytes % 512
        with self.lock:
            offset, self.used = self.used, self.used + nbytes
        block = np.frombuffer(self.mapping, np.uint8, nbytes, offset)
        weakref.finalize(block, self._reuse, offset, nbytes, current_stream(self.index)).atexit = False
        return torch.from_numpy(block)

    def _reuse(self, offset, nbytes, owner):
        if offset not in self.recorded:
            cupy.cuda.runtime.memsetAsync(self.address + offset, 0x55, nbytes, owner.cuda_stream)


@functools.cache
def _arenas():
    with torch.inference_mode(False):
        return [_Arena(index) for index in range(machine.DEVICES)]


def empty_strided(shape, strides, dtype, device):
    reach = sum(max(length - 1, 0) * stride for length, stride in zip(shape, strides, strict=True))
    block = _arenas()[_index(device)].allocate((reach + 1) * dtype.itemsize)
    return torch.Tensor._make_subclass(Tensor, block.view(dtype).as_strided(shape, strides))


class Tensor(torch.Tensor):
    is_cuda, is_cpu = True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    def _place(self):
        """Its arena, and where its storage starts in that."""
        start = self.untyped_storage().data_ptr()
        offsets = ((arena, start - arena.bytes.data_ptr()) for arena in _arenas())
        return next((arena, offset) for arena, offset in offsets if 0 <= offset < ARENA_SIZE)

    def _bare(self):
        """What a kernel has: the memory, but nothing that keeps it from being freed."""
        arena, offset = self._place()
        first = offset // self.element_size() + self.storage_offset()
        return arena.bytes.view(self.dtype).as_strided(self.shape, self.stride(), first)

    @property
    def device(self):
        return torch.device("cuda", self._place()[0].index)

    def data_ptr(self):
        arena, offset = self._place()
        return arena.address + offset + self.storage_offset() * self.element_size()

    def record_stream(self, stream):
        arena, offset = self._place()
        arena.recorded.add(offset)

    def cpu(self):
        current_stream(self.device).synchronize()
        return self._bare().clone()

    def __repr__(self):
        return f"<{self.dtype}{list(self.shape)} on {self.device}>"

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operation.is_view or operation is aten.is_set_to.default:
            with torch._C._DisableTorchDispatch():
                result = operation(*args, **kwargs)
                return tree_map_only(
                    torch.Tensor, functools.partial(torch.Tensor._make_subclass, cls), result
                )
        device = next(leaf for leaf in tree_leaves(args) if isinstance(leaf, cls)).device
        stream, bare = current_stream(device), tree_map_only(cls, cls._bare, args)
        compute = functools.partial(operation, *bare, **kwargs)
        if operation in (aten.equal.default, aten._local_scalar_dense.default) or any(
            type(leaf) is torch.Tensor for leaf in tree_leaves(args)
        ):
            stream.synchronize()
            result = compute()
            return args[0] if operation._schema.is_mutable else result
        if operation._schema.is_mutable:
            stream.launch(compute)
            return args[0]
        layout = compute()
        result = empty_strided(layout.shape, layout.stride(), layout.dtype, device)
        if "empty" not in operation.__name__:
            target = result._bare()
            stream.launch(lambda: target.copy_(compute()))
        return result


class Future(torch.futures.Future):
    __class_getitem__ = torch.futures.Future.__class_getitem__  # DDP compares its hooks' annotations

    def __init__(self, *, devices=None):
        super().__init__()
        self._devices, self._device, self._events = devices or [], None, []

    def set_result(self, result):
        if self._devices:
            self._device = _current.device
            for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
                assert tensor.device in self._devices
                (event := Event()).record(current_stream(tensor.device))
                self._events.append((tensor, event))
        super().set_result(result)

    def _order_current_streams(self):
        for tensor, event in self._events:
            (stream := current_stream(tensor.device)).inner.wait_event(event.inner)
            tensor.record_stream(stream)

    def wait(self):
        result = super().wait()
        self._order_current_streams()
        return result

    def then(self, callback):
        child = Future(devices=self._devices)

        def take_streams_from_the_pool():
            for device in self._devices:
                set_stream(Stream(device))
            set_device(self._device)
            self._order_current_streams()

        def run(_):
            with _restoring(take_streams_from_the_pool):
                try:
                    result = callback(self)
                except Exception as error:
                    child.set_exception(RuntimeError(f"the callback failed: {error!r}"))
                else:
                    child.set_result(result)

        self.add_done_callback(run)
        return child


def install(monkeypatch):
    replacements = {
        "Stream": Stream,
        "Event": Event,
        "CUDAGraph": object,
        "graph": graph,
        "current_stream": current_stream,
        "current_device": lambda: _current.device,
        "set_device": set_device,
        "set_stream": set_stream,
        "device": functools.partial(_restoring, set_device),
        "stream": functools.partial(_restoring, set_stream),
        "get_device_capability": lambda device: (9, 0),
        "_sleep": lambda cycles: current_stream().launch(lambda: time.sleep(cycles / CYCLES_PER_SECOND)),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch.futures, "Future", Future)
