"""What `aiocoll bench` runs for each collective, and what the result must be."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import aiocoll

Array: TypeAlias = NDArray[Any]

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_INEXACT: list[Any] = ["float16", ml_dtypes.bfloat16, "float32", "float64", "complex64", "complex128"]
DTYPES: dict[str, np.dtype[Any]] = {np.dtype(t).name: np.dtype(t) for t in ["bool", *_INTEGERS, *_INEXACT]}
NCCL_DTYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64"}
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


@dataclass(frozen=True)
class Case:
    """One row of the table."""

    count: int
    dtype: np.dtype[Any]
    op: str
    root: int
    algorithm: str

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

    def reduced(self, size: int) -> Array:
        total: Array = reduce(OPS[self.op][0], (self.values(rank, size) for rank in range(size)))
        return total.astype(np.result_type(total, np.float64)) / size if self.op == "avg" else total

    def buffer(self) -> Array:
        return np.zeros(self.count, self.dtype)


@dataclass(frozen=True)
class Trial:
    """A call ready to be repeated. After `reset` and one call, `output` repeats `expected`."""

    call: Callable[[], Awaitable[object]]
    input: Array
    values: Array
    output: Array
    expected: Array
    tolerance: float = 0

    def reset(self) -> None:
        self.output[...] = 0
        for start in range(0, len(self.input), _PERIOD):
            piece = self.input[start : start + _PERIOD]
            piece[...] = self.values[: len(piece)]

    def count_wrong(self) -> int:
        pieces = (self.output[start : start + _PERIOD] for start in range(0, len(self.output), _PERIOD))
        return sum(
            int(np.count_nonzero(~self._matches(piece, self.expected[: len(piece)]))) for piece in pieces
        )

    def _matches(self, actual: Array, expected: Array) -> Array:
        if self.tolerance:
            return np.asarray(abs(actual.astype(expected.dtype) - expected) <= self.tolerance * abs(expected))
        return np.asarray(actual == expected)


def _allreduce(ctx: aiocoll.Context, case: Case) -> Trial:
    buf = case.buffer()
    call = partial(ctx.allreduce, buf, case.op, algorithm=case.algorithm)
    # A mean may be rounded once for each rank.
    tolerance = ctx.size * case.epsilon if case.op == "avg" else 0
    return Trial(call, buf, case.values(ctx.rank, ctx.size), buf, case.reduced(ctx.size), tolerance)


def _broadcast(ctx: aiocoll.Context, case: Case) -> Trial:
    buf = case.buffer()
    call = partial(ctx.broadcast, buf, case.root, algorithm=case.algorithm)
    return Trial(call, buf, case.values(ctx.rank, ctx.size), buf, case.values(case.root, ctx.size))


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


WORKLOADS = {
    "allreduce": Workload(_allreduce, lambda size: 2 * (size - 1) / size, has_op=True),
    "broadcast": Workload(_broadcast),
    "barrier": Workload(_barrier, has_data=False),
    "sendrecv": Workload(_sendrecv, has_algorithms=False),
}
