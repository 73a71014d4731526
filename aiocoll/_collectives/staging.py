"""Algorithms work on contiguous memory. These copies get other arrays there and back, in small steps."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from aiocoll._collectives.arguments import Array
from aiocoll._gpu import nccl
from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices import kernels
from aiocoll_transports.devices.memory import DeviceArray, LazyArray, steps

__all__ = ["contiguous", "copy", "copy_to_all", "on_gpu", "spare", "steps", "workspace"]


def on_gpu(*arrays: Array) -> bool:
    """Whether any of them is."""
    return DeviceArray in map(type, arrays)


def spare(group: Group, like: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Uninitialised memory: on the GPU of `like` if it has one with room, else on the host."""
    if type(like) is DeviceArray:
        return DeviceWork(group).scratch(like, dtype, math.prod(shape)).reshape(shape)
    return np.empty(shape, dtype)


def workspace(
    group: Group, array: Array, dtype: np.dtype[Any] | None = None, *, in_use: bool = False
) -> Array:
    """`array` if algorithms can use it as it is, else uninitialised memory of its shape."""
    is_plain = array.flags.c_contiguous and type(array) is not LazyArray
    if is_plain and (dtype is None or dtype == array.dtype) and not in_use:
        return array
    return spare(group, array, array.shape, array.dtype if dtype is None else dtype)


async def contiguous(group: Group, array: Array, dtype: np.dtype[Any] | None = None) -> Span:
    """The elements of `array` in index order, copied only if they do not lie so."""
    if type(array) is DeviceArray:  # even if nothing will read it: a call ends only after its stream
        await DeviceWork(group).prepare(array)
    work = workspace(group, array, dtype)
    if work is not array:
        await copy(group, work, array)
    return Span.of(work)


async def copy(group: Group, target: Array, source: Array) -> None:
    """Between arrays of one shape. Their types are equal, a 16-bit float and float32, or integer and bool."""
    if target is source:
        return
    if type(source) is LazyArray:
        await _resolve(group, target, source)
        return
    if type(target) is DeviceArray or type(source) is DeviceArray:
        await _copy_with_gpu(DeviceWork(group), target, source)
        return
    if target.dtype == source.dtype and target.flags.c_contiguous and source.flags.c_contiguous:
        await group.local(Span.of(target), Span.of(source))
        return
    for to, piece in steps(target, source):
        if to.dtype == piece.dtype:
            np.copyto(to, piece)
        elif _has_bools(to, piece):
            np.not_equal(piece, 0, out=to)
        else:
            converted = workspace(group, to)
            kernels.convert(converted.reshape(-1), np.ravel(piece))
            if converted is not to:
                np.copyto(to, converted)
        await group._breathe()


def _has_bools(target: Array, source: Array) -> bool:
    return "b" in (target.dtype.kind, source.dtype.kind)


async def _resolve(group: Group, target: Array, source: LazyArray) -> None:
    for to, piece in steps(target, source):
        resolved = np.empty(piece.shape, piece.dtype)
        cast(LazyArray, piece).resolve_into(resolved)
        await copy(group, to, resolved)


async def _copy_with_gpu(work: DeviceWork, target: Array, source: Array) -> None:
    if target.dtype == source.dtype:
        if all(type(array) is DeviceArray or array.flags.c_contiguous for array in (target, source)):
            await work.move(target, source)
            return
    elif not _has_bools(target, source) and await work.convert(target, source):
        return
    for to, piece in steps(target, source, nbytes=work.part_size):  # the host does the rest
        landing = work.host_room(to) if type(to) is DeviceArray else to
        await copy(work.group, landing, await work.on_host(piece))
        await copy(work.group, to, landing)


async def copy_to_all(group: Group, targets: Sequence[Array], source: Array) -> None:
    """Fill replicas, of which `source` may be one. GPUs are filled side by side."""
    if len(targets) > 1 and on_gpu(*targets):
        work = DeviceWork(group)
        if not await nccl.broadcast(work, source, targets):
            await work.all(copy(group, target, source) for target in targets)
        return
    for target in targets:
        if target is not source:
            await copy(group, target, source)
