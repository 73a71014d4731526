"""torch's CUDA tensors for tests. Without a GPU they are those of `torch_stand_ins`."""

import numpy as np
import pytest

import machine
from machine import cupy, to_host

torch = pytest.importorskip("torch")
if machine.knobs:
    import torch_stand_ins as stand_ins
elif not torch.cuda.is_available():
    pytest.skip("this torch has no CUDA", allow_module_level=True)


def use_stand_ins(monkeypatch):
    if machine.knobs:
        stand_ins.install(monkeypatch)


def to_cuda(host, device=0):
    """A copy of a host tensor, with the same strides. The call is over when this returns."""
    device = torch.device("cuda", device % machine.DEVICES)
    empty_strided = stand_ins.empty_strided if machine.knobs else torch.empty_strided
    tensor = empty_strided(host.shape, host.stride(), dtype=host.dtype, device=device).copy_(host)
    torch.cuda.current_stream(device).synchronize()
    return tensor


def as_tensor(array, device=0):
    """`to_cuda` of a NumPy array."""
    host = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return to_cuda(host.view(getattr(torch, array.dtype.name)), device)


def as_array(tensor, dtype=None):
    """CuPy's view of a tensor."""
    dtype = np.dtype(dtype or str(tensor.dtype).removeprefix("torch."))
    memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), 2**40, tensor, tensor.device.index)
    strides = [stride * tensor.element_size() for stride in tensor.stride()]
    return cupy.ndarray(tuple(tensor.shape), dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


def as_numpy(tensor, dtype=None):
    """As `to_host`, it waits for no stream."""
    return to_host(as_array(tensor, dtype))
