"""Arrays and tensors that the other ranks of the host can read where they lie."""

import errno
import math
import mmap
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiocoll._buffers import tensors
from aiocoll._buffers.descriptions import MAX_BYTES, describe, number_type
from aiocoll._buffers.libraries import imported
from aiocoll._buffers.results import check_like
from aiocoll_transports.devices.span import address_of
from aiocoll_transports.extents import declare_lasting
from aiocoll_transports.net.cgroups import memory_left
from aiocoll_transports.shm.heap import process_heap

# Asking how much memory is left takes as long as reserving this much.
_CHECKED_FROM = 1 << 20


def empty(shape: object, dtype: object, like: object) -> Any:
    kind, lengths, element = check_like(like), _check_shape(shape), check_type(dtype)
    if kind.name not in ("numpy", "torch") or kind.is_on_gpu:
        raise TypeError(
            f"like={like!r:.80} asks for an array that is on a GPU or cannot be written in place; "
            "ctx.empty makes NumPy arrays, or with like='torch' tensors on the CPU"
        )
    if element.subdtype:
        lengths, element = (*lengths, *element.shape), element.base
    kind.check(element)
    return kind.new(lengths, element, _allocate)[1]


def _check_shape(shape: Any) -> tuple[int, ...]:
    try:
        is_several = isinstance(shape, Iterable) and not isinstance(shape, str)
        is_several &= getattr(shape, "ndim", None) != 0
        lengths = tuple(map(operator.index, shape if is_several else [shape]))
    except TypeError:
        raise TypeError(f"shape={shape!r:.80} is not a shape; give an int, or a tuple of ints") from None
    if min(lengths, default=0) < 0:
        raise ValueError(f"shape={shape!r:.80} has a negative length; give the length of every axis")
    return lengths


def check_type(dtype: Any) -> np.dtype[Any]:
    try:
        element = _read_type(dtype)
    except (TypeError, ValueError):
        raise TypeError(
            f"dtype={dtype!r:.80} is not a type; give one of NumPy's or torch's, or a name such as 'bfloat16'"
        ) from None
    if element.hasobject:
        raise TypeError(f"dtype={dtype!r:.80} holds Python objects, which cannot be shared; use numbers")
    return element


def _read_type(dtype: Any) -> np.dtype[Any]:
    if isinstance(dtype, imported("torch", "dtype")):
        return tensors.element_type(dtype)
    try:
        return np.dtype("float32" if dtype is None else dtype)
    except TypeError:
        if not isinstance(dtype, str):
            raise
        return number_type(dtype.strip().lower().removeprefix("torch."))


def _allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    nbytes = math.prod(shape) * dtype.itemsize
    if not nbytes:
        return np.empty(shape, dtype)
    array = _in_shared_memory(shape, dtype, nbytes)
    declare_lasting(array, address_of(array), nbytes, shared=True)  # its views keep it alive
    return array


def _in_shared_memory(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> NDArray[Any]:
    # The kernel does not refuse shared memory that it lacks: it kills a process to find some.
    if nbytes >= _CHECKED_FROM and nbytes > (left := min(memory_left(), MAX_BYTES)):
        raise _shortage(shape, dtype, f"and only {left:,} are available")
    try:
        return _in_heap(shape, dtype, nbytes)
    except OSError:  # No descriptor, no address space, or a sandbox. Peers then get copies.
        pass
    try:
        return np.ndarray(shape, dtype, mmap.mmap(-1, nbytes, mmap.MAP_SHARED | mmap.MAP_POPULATE))
    except OSError as error:
        raise _shortage(shape, dtype, f"which cannot be mapped ({error.strerror})") from None


def _in_heap(shape: tuple[int, ...], dtype: np.dtype[Any], nbytes: int) -> NDArray[Any]:
    if (block := process_heap().allocate(nbytes)) is None:
        raise OSError(errno.ENOSPC, "the heap is full")
    return np.ndarray(shape, dtype, block)  # type: ignore[arg-type]  # NumPy lists only some buffers


def _shortage(shape: tuple[int, ...], dtype: np.dtype[Any], why: str) -> MemoryError:
    nbytes = math.prod(shape) * dtype.itemsize
    return MemoryError(
        f"{describe(dtype, shape):.200} takes {nbytes:,} bytes, {why}; "
        "ask for less, or free other buffers first"
    )
