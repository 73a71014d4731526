"""What `aiocoll bench` runs for each collective, and what the result must be."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import aiocoll
from aiocoll._collectives.operators import OpName
from aiocoll_transports.devices.cuda.driver import load as load_cupy

Array: TypeAlias = NDArray[Any]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_INEXACT: list[Any] = ["float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128"]
DTYPES: dict[str, np.dtype[Any]] = {np.dtype(t).name: np.dtype(t) for t in ["bool", *_INTEGERS, *_INEXACT]}
DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "bf16": "bfloat16"} | {
    f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)
}
# For each reduction, NumPy's function and the kinds of type that it is defined for. bfloat16's kind is V.
OPS: dict[str, tuple[np.ufunc, str]] = {
    "sum": (np.add, "biufVc"),
    "prod": (np.multiply, "biufVc"),
    "min": (np.minimum, "biufV"),
    "max": (np.maximum, "biufV"),
    "avg": (np.add, "fVc"),
    "band": (np.bitwise_and, "biu"),
    "bor": (np.bitwise_or, "biu"),
    "bxor": (np.bitwise_xor, "biu"),
}
# Test data repeats after this many elements: a prime, so that no chunk can stand in for another.
_PERIOD = 65_521
_FUSED_ARRAY_BYTES = 4096


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    count: int
    dtype: np.dtype[Any]
    op: OpName
    root: int
    algorithm: str
    gpu: int | None = None

    @property
    def epsilon(self) -> float:
        return float(ml_dtypes.finfo(self.dtype).eps)  # type: ignore[no-untyped-call]

    def values(self, rank: int, size: int) -> Array:
        """One period of a rank's input. Any order of reducing the ranks' values gives the same result."""
        random = np.random.default_rng(rank)
        count = min(self.count, _PERIOD)
        if self.dtype.kind == "b":
            return random.integers(0, 2, count).astype(self.dtype)
        if self.dtype.kind in "iu":  # odd factors keep a wrapping product from reaching 0
            return (random.integers(0, 2**63, count) | (self.op == "prod")).astype(self.dtype)
        # Whole numbers whose sums and products the type holds exactly, so that no rounding hides an error.
        exact = min(int(2 / self.epsilon), 2**20)
        if self.op == "prod":
            factors = np.where(np.arange(count) % size == rank, random.integers(2, 200, count), 1)
            return np.asarray(factors * random.choice([-1, 1], count), self.dtype)
        parts = random.integers(0, max(1, exact // size), (2, count), endpoint=True)
        return np.asarray(parts[0] + 1j * parts[1] if self.dtype.kind == "c" else parts[0], self.dtype)

    def reduced(self, size: int, ranks: int | None = None) -> Array:
        """The reduction over the first `ranks`, by default all."""
        ranks = ranks or size
        total: Array = reduce(OPS[self.op][0], (self.values(rank, size) for rank in range(ranks)))
        return total.astype(np.result_type(total, np.float64)) / ranks if self.op == "avg" else total

    def buffer(self, *rows: int) -> Array:
        zeros: Array = np.zeros((*rows, self.count), self.dtype)
        if self.gpu is not None:
            with load_cupy().cuda.Device(self.gpu):
                zeros = load_cupy().asarray(zeros)
        return zeros

    def piece(self, size: int) -> "Case":
        """One rank's share. As in nccl-tests, a row's size is that of all the pieces together."""
        return replace(self, count=-(-self.count // size))

    def tolerance(self, size: int) -> float:
        """A mean may be rounded once for each rank."""
        return size * self.epsilon if self.op == "avg" else 0


@dataclass(frozen=True)
class Trial:
    """A call ready to be repeated. After `reset` and one call, each row of `output` repeats `expected`'s."""

    call: Callable[[], Awaitable[object]]
    input: Array
    values: Array
    output: Array
    expected: Array
    tolerance: float = 0

    def reset(self) -> None:
        with _on_host(self.output) as output:
            output[...] = 0
        with _on_host(self.input) as whole:
            for piece, values in self._periods(whole):
                piece[...] = values

    def rewriter(self) -> Callable[[], None]:
        """Returns the quickest way to restore the input to what `reset` has just made it."""
        if not isinstance(self.input, np.ndarray):
            return _gpu_rewriter(self.input)
        periods = self._periods(self.input)

        def rewrite() -> None:
            for piece, values in periods:
                piece[...] = values

        return rewrite

    def _periods(self, whole: Array) -> list[tuple[Array, Array]]:
        pieces = (whole[..., start : start + _PERIOD] for start in range(0, whole.shape[-1], _PERIOD))
        return [(piece, self.values[..., : piece.shape[-1]]) for piece in pieces]

    def count_wrong(self) -> int:
        with _on_host(self.output) as output:
            pieces = [output[..., start : start + _PERIOD] for start in range(0, output.shape[-1], _PERIOD)]
        return sum(
            int(np.count_nonzero(~self._matches(piece, self.expected[..., : piece.shape[-1]])))
            for piece in pieces
        )

    def _matches(self, actual: Array, expected: Array) -> Array:
        if self.tolerance:
            return np.asarray(abs(actual.astype(expected.dtype) - expected) <= self.tolerance * abs(expected))
        return np.asarray(actual == expected)


def _gpu_rewriter(array: Any) -> Callable[[], None]:
    with array.device:
        fresh = load_cupy().asarray(array.get())

    def rewrite() -> None:
        with array.device:
            array.data.copy_from_device_async(fresh.data, array.nbytes, load_cupy().cuda.get_current_stream())

    return rewrite


@contextmanager
def _on_host(array: Any) -> Iterator[Array]:
    """A NumPy array itself, or a copy of a GPU's that is written back."""
    if isinstance(array, np.ndarray):
        yield array
        return
    with array.device:
        yield (copy := array.get())
        array.set(copy)


@dataclass(frozen=True)
class _Raw:
    """A codec for flat arrays, so that the object calls are timed and not an encoding."""

    dtype: np.dtype[Any]

    def dumps(self, array: Array) -> bytes:
        return array.tobytes()

    def loads(self, data: bytes) -> Array:
        return np.frombuffer(data, self.dtype)


def _small_arrays(buf: Array) -> list[Array]:
    step = _FUSED_ARRAY_BYTES // buf.itemsize
    return [buf[start : start + step] for start in range(0, len(buf), step)]


def _for_each_rank(values: Array, size: int) -> Array:
    return np.stack([np.roll(values, rank) for rank in range(size)])


def _allreduce(ctx: aiocoll.Context, case: Case, *, many: bool = False) -> Trial:
    buf = case.buffer()
    method = partial(ctx.allreduce_many, _small_arrays(buf)) if many else partial(ctx.allreduce, buf)
    call = partial(method, case.op, algorithm=case.algorithm)
    return Trial(
        call, buf, case.values(ctx.rank, ctx.size), buf, case.reduced(ctx.size), case.tolerance(ctx.size)
    )


def _reduce(ctx: aiocoll.Context, case: Case) -> Trial:
    buf, values = case.buffer(), case.values(ctx.rank, ctx.size)
    call = partial(ctx.reduce, buf, case.root, case.op, algorithm=case.algorithm)
    if ctx.rank != case.root:
        return Trial(call, buf, values, buf, values)
    return Trial(call, buf, values, buf, case.reduced(ctx.size), case.tolerance(ctx.size))


def _scan(ctx: aiocoll.Context, case: Case) -> Trial:
    buf, expected = case.buffer(), case.reduced(ctx.size, ctx.rank + 1)
    call = partial(ctx.scan, buf, case.op, algorithm=case.algorithm)
    return Trial(call, buf, case.values(ctx.rank, ctx.size), buf, expected, case.tolerance(ctx.size))


def _reduce_scatter(ctx: aiocoll.Context, case: Case) -> Trial:
    case = case.piece(ctx.size)
    buf, out = case.buffer(ctx.size), case.buffer(1)
    call = partial(ctx.reduce_scatter, buf, case.op, out=out, algorithm=case.algorithm)
    values = _for_each_rank(case.values(ctx.rank, ctx.size), ctx.size)
    return Trial(call, buf, values, out, np.roll(case.reduced(ctx.size), ctx.rank), case.tolerance(ctx.size))


def _broadcast(ctx: aiocoll.Context, case: Case, *, many: bool = False) -> Trial:
    buf = case.buffer()
    method = partial(ctx.broadcast_many, _small_arrays(buf)) if many else partial(ctx.broadcast, buf)
    call = partial(method, case.root, algorithm=case.algorithm)
    return Trial(call, buf, case.values(ctx.rank, ctx.size), buf, case.values(case.root, ctx.size))


def _broadcast_object(ctx: aiocoll.Context, case: Case) -> Trial:
    buf, out = case.buffer(), case.buffer()

    async def call() -> None:
        out[...] = await ctx.broadcast_object(
            buf, case.root, codec=_Raw(case.dtype), algorithm=case.algorithm
        )

    return Trial(call, buf, case.values(ctx.rank, ctx.size), out, case.values(case.root, ctx.size))


def _gather(name: str, ctx: aiocoll.Context, case: Case) -> Trial:
    case = case.piece(ctx.size)
    buf, out, values = case.buffer(), case.buffer(ctx.size), case.values(ctx.rank, ctx.size)
    root = () if name.startswith("all") else (case.root,)

    async def gather_objects() -> None:
        np.stack(await ctx.allgather_object(buf, codec=_Raw(case.dtype), algorithm=case.algorithm), out=out)

    gather_arrays = partial(getattr(ctx, name), buf, *root, out=out.ravel(), algorithm=case.algorithm)
    call = gather_objects if name == "allgather_object" else gather_arrays
    if root and ctx.rank != case.root:
        return Trial(call, buf, values, buf, values)
    return Trial(call, buf, values, out, np.stack([case.values(rank, ctx.size) for rank in range(ctx.size)]))


def _scatter(name: str, ctx: aiocoll.Context, case: Case) -> Trial:
    case = case.piece(ctx.size)
    buf, out = case.buffer(ctx.size), case.buffer()
    args = (buf,) if name == "scatter" else (buf.ravel(), [case.count] * ctx.size)
    given = args if ctx.rank == case.root else [None] * len(args)
    call = partial(getattr(ctx, name), *given, case.root, out=out, algorithm=case.algorithm)
    values = _for_each_rank(case.values(case.root, ctx.size), ctx.size)
    return Trial(call, buf, values, out, values[ctx.rank])


def _alltoall(name: str, ctx: aiocoll.Context, case: Case) -> Trial:
    case = case.piece(ctx.size)
    buf, out = case.buffer(ctx.size), case.buffer(ctx.size)
    args = (buf,) if name == "alltoall" else (buf.ravel(), [case.count] * ctx.size)
    call = partial(getattr(ctx, name), *args, out=out.ravel(), algorithm=case.algorithm)
    expected = np.stack([np.roll(case.values(rank, ctx.size), ctx.rank) for rank in range(ctx.size)])
    return Trial(call, buf, _for_each_rank(case.values(ctx.rank, ctx.size), ctx.size), out, expected)


def _barrier(ctx: aiocoll.Context, case: Case) -> Trial:
    nothing = case.buffer()
    return Trial(partial(ctx.barrier, algorithm=case.algorithm), nothing, nothing, nothing, nothing)


def _sendrecv(ctx: aiocoll.Context, case: Case) -> Trial:
    sent, received = case.buffer(), case.buffer()
    right, left = (ctx.rank + 1) % ctx.size, (ctx.rank - 1) % ctx.size
    call = partial(ctx.sendrecv, sent, right, received, left)
    return Trial(call, sent, case.values(ctx.rank, ctx.size), received, case.values(left, ctx.size))


@dataclass(frozen=True)
class Workload:
    prepare: Callable[[aiocoll.Context, Case], Trial]
    # Bus bandwidth over algorithm bandwidth for a number of ranks, as nccl-tests defines it.
    bus_factor: Callable[[int], float] = lambda size: 1
    has_data: bool = True
    has_op: bool = False
    has_algorithms: bool = True


def _all_but_own(size: int) -> float:
    return (size - 1) / size


def _there_and_back(size: int) -> float:
    return 2 * _all_but_own(size)


WORKLOADS = {
    "allreduce": Workload(_allreduce, _there_and_back, has_op=True),
    "allreduce_many": Workload(partial(_allreduce, many=True), _there_and_back, has_op=True),
    "reduce": Workload(_reduce, has_op=True),
    "reduce_scatter": Workload(_reduce_scatter, _all_but_own, has_op=True),
    "scan": Workload(_scan, has_op=True),
    "broadcast": Workload(_broadcast),
    "broadcast_many": Workload(partial(_broadcast, many=True)),
    "broadcast_object": Workload(_broadcast_object),
    **{
        name: Workload(partial(prepare, name), _all_but_own)
        for prepare, names in [
            (_gather, ["allgather", "allgatherv", "allgather_object", "gather", "gatherv"]),
            (_scatter, ["scatter", "scatterv"]),
            (_alltoall, ["alltoall", "alltoallv"]),
        ]
        for name in names
    },
    "barrier": Workload(_barrier, has_data=False),
    "sendrecv": Workload(_sendrecv, has_algorithms=False),
}
