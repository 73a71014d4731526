"""DLPack to and from NumPy, which does not know the protocol's bfloat16 and so carries it as uint16."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll._buffers.descriptions import number_type
from aiocoll._gpu import buffers as gpu
from aiocoll_transports.devices.dtypes import type_name
from aiocoll_transports.devices.span import address_of, array_at

# The device types of dlpack.h that are host memory: plain, and pinned for CUDA or ROCm.
HOST_DEVICES = (1, 3, 11)

_UINT, _BFLOAT = 1, 4
_READ_ONLY, _IS_COPIED = 1, 2
# Their arrays never change, which a capsule from before DLPack 1.0 has no way to say.
_IMMUTABLE_LIBRARIES = ("jax", "jaxlib", "tensorflow", "pyarrow")

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


class _Unversioned(ctypes.Structure):
    _fields_ = (("tensor", _Tensor), ("manager", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


class _Export:
    """Stands between a producer and its consumer, and reads the capsule on its way."""

    def __init__(self, producer: Any, relabel: tuple[int, int] | None = None) -> None:
        """With `relabel`, 16-bit tensors of the first type code come out under the second."""
        self.producer, self.relabel = producer, relabel
        self.is_relabelled = self.is_writable = self.is_copy = False
        self.capsule: object = None

    def __dlpack_device__(self) -> Any:
        return self.producer.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.capsule = self.producer.__dlpack__(**options)
        name = _capsule_name(capsule)
        managed: _Versioned | _Unversioned
        if name == b"dltensor_versioned":
            managed = _Versioned.from_address(_capsule_pointer(capsule, name))
            self.is_writable, self.is_copy = not managed.flags & _READ_ONLY, bool(managed.flags & _IS_COPIED)
        elif name == b"dltensor":
            managed = _Unversioned.from_address(_capsule_pointer(capsule, name))
            self.is_writable = not _is_immutable(self.producer, managed.deleter)
        else:
            raise BufferError(f"its __dlpack__ returned a capsule named {name!r}")
        if self.relabel and (managed.tensor.type_code, managed.tensor.bits) == (self.relabel[0], 16):
            managed.tensor.type_code, self.is_relabelled = self.relabel[1], True
        return capsule


def _is_immutable(producer: object, deleter: int | None) -> bool:
    if any(kind.__module__.partition(".")[0] in _IMMUTABLE_LIBRARIES for kind in type(producer).__mro__):
        return True
    for interface in "__array_interface__", "__cuda_array_interface__":
        if isinstance(data := getattr(producer, interface, {}).get("data"), tuple) and data[1]:
            return True
    # A wrapper hides the array's type, but its capsule still comes from that library's code.
    return deleter is not None and _is_code_of_immutable_library(deleter)


@functools.lru_cache(maxsize=64)
def _is_code_of_immutable_library(address: int) -> bool:
    info = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    if not ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info):
        return False
    file = Path(os.fsdecode(info[0] or b"")).resolve()
    folders = [
        each for name in _IMMUTABLE_LIBRARIES for each in getattr(sys.modules.get(name), "__path__", ())
    ]
    return any(file.is_relative_to(Path(folder).resolve()) for folder in folders)


def to_numpy(producer: Any) -> tuple[NDArray[Any], bool]:
    """A view of what a producer exports, on the host or a GPU, and whether it says that this is a copy."""
    if producer.__dlpack_device__()[0] in gpu.DLPACK_DEVICES:
        array = gpu.from_dlpack(export := _Export(producer))
    else:
        # NumPy's own array is read-only for every unversioned capsule.
        shared = np.from_dlpack(export := _Export(producer, (_BFLOAT, _UINT)))
        dtype = number_type("bfloat16") if export.is_relabelled else shared.dtype
        # Some producers free the tensor's record with the capsule, yet NumPy reads it when `shared` goes.
        owner = export.capsule, shared  # released last to first
        array = array_at(np.ndarray, address_of(shared), dtype, shared.shape, shared.strides, owner)
    if not export.is_writable:
        array.flags.writeable = False
    return array, export.is_copy


def from_numpy(array: NDArray[Any], from_dlpack: Callable[[Any], Any]) -> Any:
    """What another library's `from_dlpack` makes of `array`."""
    if type_name(array.dtype) == "bfloat16" and array.dtype.isnative:
        return from_dlpack(_Export(array.view(np.uint16), (_UINT, _BFLOAT)))
    return from_dlpack(array)
