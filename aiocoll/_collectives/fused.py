"""Calls on many arrays. Small ones of a type are packed into buckets, and large ones go as they lie."""

import hashlib
from array import array as TypedArray
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sized
from itertools import accumulate, islice
from mmap import mmap
from types import NoneType
from typing import Any, TypeAlias, get_args

import numpy as np

from aiocoll._buffers import Unmade, check_container, check_lasting, describe, made, view
from aiocoll._buffers.values import SCALARS, immutable_types, is_immutable, renew
from aiocoll._collectives import nests
from aiocoll._collectives.arguments import Array, check_apart, check_rank
from aiocoll._collectives.compression import check_compression
from aiocoll._collectives.operators import OpName, Reduction, check_mixed_reduction, check_reduction, name_of
from aiocoll._collectives.overlaps import suspects
from aiocoll._collectives.packing import Layout, pack, unpack, views
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.reduce import reduce_in_place
from aiocoll._collectives.replicas import Replicas
from aiocoll._collectives.residual import Feedback
from aiocoll._collectives.spread import broadcast_array
from aiocoll._collectives.staging import copy, on_gpu, steps
from aiocoll._engine.plans import Invocation
from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Group, Span

# Packing a bucket must not hold up the loop.
_LARGEST_BUCKET = 2 * 1024 * 1024
# A large array goes in parts, which bounds the copy that strides or `accumulate` call for.
_LARGEST_PART = 16 * 1024 * 1024
_ARRAYS_SHOWN = 4
# Telling whether two interleaved arrays share memory takes some microseconds.
_PAIRS_AT_ONCE = 64

# The int is where the array starts among the elements of all buckets.
_Transfer: TypeAlias = Callable[[Group, Array, int], Awaitable[None]]


def allreduce_many(
    planner: Planner,
    arrays: object,
    op: object,
    accumulate: object,
    algorithm: object,
    base: object,
    compress: object,
    residual: object,
) -> Invocation:
    bundle = _Bundle(planner, arrays, name_of(op), sends=True, receives=True)
    bundle.check_apart()
    reductions = {dtype: _check_type(bundle, op, dtype, accumulate) for dtype in bundle.layout.types}
    # Without arrays, `op` is checked on a type that has it.
    any_type = np.dtype(np.float32 if name_of(op) == "avg" else np.int32)
    name = next(iter(reductions.values())).name if reductions else check_reduction(op, any_type).name
    compression = feedback = None
    if compress is not None or residual is not None:
        compression = check_compression(planner, compress, name, algorithm, base)
        compression.check_arrays(bundle.arrays, bundle.name)
        if compression.crosses_hosts:
            # Buckets that do not follow the number of ranks let a residual outlast a `shrink`.
            bundle.lay_out(_LARGEST_BUCKET, compression.alignment)
        if residual is not None:
            count = sum(count for _, count, _ in bundle.layout.buckets)
            feedback = Feedback(residual, bundle.summary(), compression.name, count)
    signature = planner.signature(
        "allreduce_many",
        bundle.summary(),
        op=name,
        accumulate=[each.accumulate for each in reductions.values() if each.accumulate] or None,
        algorithm=planner.asked_for("allreduce", algorithm, base),
        compress=compression and compression.name,
    )

    def transfer(group: Group, array: Array, start: int) -> Awaitable[None]:
        if compression and compression.crosses_hosts:
            chosen, reduction = compression.prepare(array.dtype, 1, feedback, start)
        else:
            reduction = reductions[array.dtype]
            chosen = planner.choose("allreduce", algorithm, array.size * reduction.dtype.itemsize, base)
        return reduce_in_place(
            group._reducing(reduction.reducer), chosen, reduction, [array], [array], group.size
        )

    invoke = Invocation if feedback is None else feedback.invoke
    invocation = invoke(signature, bundle.run, transfer, result=bundle.result)
    return planner.gpu_chunks.offer(invocation, *bundle.arrays)


def _check_type(bundle: "_Bundle", op: object, dtype: np.dtype[Any], accumulate: object) -> Reduction:
    try:
        return check_mixed_reduction(op, dtype, accumulate)
    except (TypeError, ValueError) as error:
        if name_of(op) in get_args(OpName) and len(bundle.layout.types) > 1:
            index = next(at for at, array in enumerate(bundle.arrays) if array.dtype == dtype)
            error.args = (f"{error} ({bundle.name(index)} is the first array of that type)",)
        raise


def broadcast_many(planner: Planner, arrays: object, root: object, algorithm: object) -> Invocation:
    root = check_rank(root, "root", planner.size)
    bundle = _Bundle(planner, arrays, None, sends=planner.rank == root, receives=planner.rank != root)
    signature = planner.signature(
        "broadcast_many", bundle.summary(), root=root, algorithm=planner.asked_for("broadcast", algorithm)
    )

    def transfer(group: Group, array: Array, start: int) -> Awaitable[None]:
        return broadcast_array(group, planner.choose("broadcast", algorithm, array.nbytes), array, root)

    invocation = Invocation(signature, bundle.run, transfer, result=bundle.result)
    return planner.gpu_chunks.offer(invocation, *bundle.arrays)


class _Bundle:
    """The arrays of one call, in an order and in buckets that are the same on every rank."""

    def __init__(self, planner: Planner, given: Any, op: str | None, *, sends: bool, receives: bool) -> None:
        self.planner, self.sends, self.receives = planner, sends, receives
        self.result = given
        self.keys: list[str] | None = None
        self.suspects: Iterator[tuple[int, int]] | None = None
        self.copies: list[tuple[Array, Array]] = []
        """New memory, each with the value that cannot be changed and that it must first be filled from."""
        try:
            self.arrays = self._views(given, op)
        except TypeError:
            check_container(given, "arrays", receives)
            raise
        self.lay_out(min(planner.chunk_size * max(planner.size, 2), _LARGEST_BUCKET), alignment=1)

    def _views(self, given: Any, op: str | None) -> list[Array]:
        receives = self.receives
        if isinstance(given, Mapping) and nests.is_node(given):
            spell = ascii if set(map(type, given)) <= {str, int} else nests.spell  # the same text, sooner
            by_key = dict(zip(map(spell, given), given.values(), strict=True))
            self.keys = sorted(by_key)
            buffers = [by_key[key] for key in self.keys]
        elif isinstance(given, list | tuple):
            buffers = list(given)
        elif isinstance(given, Iterable) and not _is_one_buffer(given):
            buffers = self.result = list(given)
        elif given is None:
            raise TypeError(
                "arrays is None, but every rank passes a list or dict of the same form; "
                "where only the root knows that, use broadcast_stream or broadcast_object"
            )
        else:
            raise TypeError(f"arrays is one {type(given).__name__}; pass a list or dict of arrays")
        others: set[type] = set()  # than plain arrays
        arrays = views(buffers, receives, lambda at: others.add(type(buffers[at])))
        if is_nest := any(map(_needs_taking_apart, others)):
            buffers = self._take_apart(self.result, op)
        if others:
            arrays = views(buffers, receives, lambda at: view(buffers[at], self.name(at), writable=receives))
        if receives and not is_nest and type(given) not in nests.PLAIN:
            check_lasting(arrays, self._look_up_again(given), self.name)
        return arrays

    def _take_apart(self, nest: Any, op: str | None) -> list[object]:
        """The buffers to work on, of a container that is nested or has values that cannot be changed."""
        by_path: dict[str, object] = {}
        form = nests.take_apart(nest, by_path)
        buffers = list(by_path.values())
        is_flat_list = form.keys is None and all(isinstance(each, str) for each in form.children)
        self.keys = None if is_flat_list else [path[1:-1] for path in by_path]
        if self.receives and not form.is_plain:
            nests.take_apart(nest, again := dict[str, object]())
            for path, leaf in by_path.items():
                if not is_immutable(leaf):
                    name = f"arrays{path:.200}"
                    check_lasting([view(leaf, name, writable=True)], [again[path]], [name].__getitem__)
        for index, (path, leaf) in enumerate(by_path.items()):
            if is_immutable(leaf) and (self.receives or isinstance(leaf, SCALARS)):
                source, target, by_path[path] = renew(leaf, self.name(index), op, self.planner.size)
                buffers[index] = target
                if self.sends and source is not target:
                    self.copies.append((target, source))
        self.result = Unmade(lambda: nests.fill(form, {path: made(leaf) for path, leaf in by_path.items()}))
        return buffers

    def lay_out(self, bucket_bytes: int, alignment: int) -> None:
        self.layout, self.alignment = Layout(self.arrays, bucket_bytes, alignment), alignment

    def _look_up_again(self, given: Iterable[object]) -> Iterable[object]:
        if isinstance(given, Mapping):
            return (given[key] for key in sorted(given, key=nests.spell))
        return given if isinstance(given, Sized) and not isinstance(given, Iterator) else ()

    def check_apart(self) -> None:
        """Look at the next pairs of arrays that may share memory. If there are more, `run` goes on."""
        pairs = self.suspects or suspects(self.arrays)
        some = list(islice(pairs, _PAIRS_AT_ONCE))
        check_apart(self.arrays, self.name, some)
        self.suspects = pairs if len(some) == _PAIRS_AT_ONCE else None

    def name(self, index: int) -> str:
        return f"arrays[{index if self.keys is None else self.keys[index][:200]}]"

    def summary(self) -> str:
        """The first arrays in words, and a digest of all keys, types and shapes."""
        shown = [
            (f"{self.keys[index][:40]}: " if self.keys else "") + describe(array.dtype, array.shape)[:40]
            for index, array in enumerate(self.arrays[:_ARRAYS_SHOWN])
        ]
        if len(self.arrays) > _ARRAYS_SHOWN:
            shown.append(f"and {len(self.arrays) - _ARRAYS_SHOWN} more")
        types = [describe(dtype, ()) for dtype in self.layout.types]
        digest = hashlib.blake2b(f"{types}{self.keys}".encode() + self.layout.shapes, digest_size=12)
        return f"[{', '.join(shown)}] with digest {digest.hexdigest()}"

    async def run(self, group: Group, transfer: _Transfer) -> None:
        async def carry(placed: tuple[tuple[np.dtype[Any], int, list[Array]], int]) -> None:
            (dtype, count, arrays), start = placed
            if len(arrays) == 1:
                for (part,) in steps(arrays[0], nbytes=_LARGEST_PART):
                    await transfer(group, part, start)
                    start += part.size
                return
            if on_gpu(*arrays):
                await self._carry_on_gpu(DeviceWork(group), transfer, count, arrays, start)
                return
            packed = group.scratch(Span.of(np.empty(0, dtype)), count)
            if self.sends:
                pack(packed, arrays, self.alignment)
            await transfer(group, packed._elements, start)
            if self.receives:
                unpack(packed, arrays, self.alignment)

        for pair in self.copies:
            await copy(group, *pair)
        while self.suspects:
            await group._breathe()
            self.check_apart()
        if group.chunk_size > self.planner.chunk_size:  # all are on GPUs, which do the packing
            self.lay_out(group.chunk_size, self.alignment)
        if self.arrays:
            buckets = self.layout.buckets
            starts = accumulate((count for _, count, _ in buckets), initial=0)
            largest = min(
                max((count * dtype.itemsize for dtype, count, _ in buckets), default=0), _LARGEST_PART
            )
            # A bucket is packed, and its algorithm may take as much again.
            await group._pipeline_large(list(zip(buckets, starts, strict=False)), carry, 2 * largest)
        else:  # still meet the others, who may have some
            await self.planner.choose("barrier", "auto", 0).run(group)

    async def _carry_on_gpu(
        self, work: DeviceWork, transfer: _Transfer, count: int, arrays: list[Array], start: int
    ) -> None:
        packed = work.scratch(next(filter(on_gpu, arrays)), count=count)
        ends = accumulate(array.size for array in arrays)
        slots = [packed[end - a.size : end].reshape(a.shape) for a, end in zip(arrays, ends, strict=True)]

        async def copy_each(targets: list[Array], sources: list[Array]) -> None:
            for pair in await work.move_direct(zip(targets, sources, strict=True)):
                await copy(work.group, *pair)

        if self.sends:
            await copy_each(slots, arrays)
        await transfer(work.group, packed, start)
        if self.receives:
            await copy_each(arrays, slots)


def _needs_taking_apart(kind: type) -> bool:
    unusual: Any = (*nests.NODES, NoneType, *immutable_types())
    return issubclass(kind, unusual)


def _is_one_buffer(given: object) -> bool:
    """Or anything else whose items are not to be taken for separate values."""
    if hasattr(given, "shape") or hasattr(given, "__dlpack__"):
        return True
    return isinstance(given, Replicas | str | bytes | bytearray | TypedArray | mmap | set | frozenset)
