"""A call's `op` and `accumulate`, checked against its type."""

import dis
import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices import kernels
from aiocoll_transports.devices.dtypes import is_packed, type_name
from aiocoll_transports.devices.span import Reducer

OpName: TypeAlias = Literal[
    "sum", "prod", "min", "max", "mean", "avg", "land", "lor", "lxor", "band", "bor", "bxor"
]
Op: TypeAlias = OpName | Callable[..., object]
"""The type of a reduction's `op`, for your own annotations.

It is "sum", "prod", "min", "max", "mean" (or "avg"), the logical "land", "lor" and "lxor", the bitwise
"band", "bor" and "bxor", or an associative and commutative function `op(a, b, out=…)`.
"""

_FLOAT32, _BOOL = np.dtype(np.float32), np.dtype(np.bool_)
_HALF_TYPES = ("float16", "bfloat16")
# These work on bools, whatever the buffer holds, so even one rank's result is 0 or 1.
_LOGICAL = {"land": "band", "lor": "bor", "lxor": "bxor"}
# NumPy does these, in which NaT wins as a NaN does.
_OF_TIMES: dict[str, dict[str, np.ufunc]] = {
    "M": {"min": np.minimum, "max": np.maximum},
    "m": {"min": np.minimum, "max": np.maximum, "sum": np.add},
}
_LOOK_UPS = ("LOAD_ATTR", "LOAD_METHOD")


class Reduction(NamedTuple):
    name: str
    reducer: Reducer
    dtype: np.dtype[Any]
    """The type in which partial results are kept and sent."""
    accumulate: str | None
    """That type's name, where it is not the buffer's."""
    averages: bool

    async def finish(self, group: Group, total: Span, contributions: int) -> None:
        """Turn the reduction of so many buffers into the result."""
        if not self.averages or contributions < 2:
            return
        if total._is_on_gpu:
            await DeviceWork(group).divide(total._elements, contributions)
        else:
            await group._convert(total, total, kernels.find_division(self.dtype), contributions)


def name_of(op: object) -> str | None:
    """As ranks compare it. None for a function."""
    name = op.strip().lower() if isinstance(op, str) else None
    return "avg" if name == "mean" else name


def check_reduction(op: object, dtype: np.dtype[Any], accumulate: Any = None) -> Reduction:
    if type(op) is str and (accumulate is None or type(accumulate) is str):
        return _named_reduction(op, dtype, accumulate)
    return _reduction(op, dtype, accumulate)


def check_mixed_reduction(op: object, dtype: np.dtype[Any], accumulate: Any) -> Reduction:
    """For one type among several, where `accumulate` concerns only the 16-bit floats."""
    if accumulate is not None and type_name(dtype) not in _HALF_TYPES:
        _asks_for_float32(accumulate, _FLOAT32)
        accumulate = None
    return check_reduction(op, dtype, accumulate)


def _reduction(op: object, dtype: np.dtype[Any], accumulate: Any) -> Reduction:
    if is_packed(dtype):
        raise TypeError(
            f"{type_name(dtype)} is a packed type, which can be moved but not reduced; "
            "unpack it to an integer or float type first"
        )
    name, widens = name_of(op), _asks_for_float32(accumulate, dtype)
    if callable(op) and not _takes_no_out(op):
        working = _FLOAT32 if widens else dtype
        return Reduction(
            f"<{_name_function(op)}>", Reducer(op), working, "float32" if widens else None, False
        )
    if name is None or name not in get_args(OpName):
        raise (TypeError if name is None else ValueError)(
            f"op={op!r:.80} is not a reduction; choose from {', '.join(get_args(OpName))}, "
            "or give a function op(a, b, out=…)"
        )
    if dtype.kind in _OF_TIMES:
        if name not in (functions := _OF_TIMES[dtype.kind]):
            raise TypeError(f"op={op!r} cannot reduce {dtype}; use {' or '.join(functions)}")
        return Reduction(name, Reducer(functions[name]), dtype, None, False)
    if name in _LOGICAL:
        if dtype.kind not in "biu":
            raise TypeError(f"op={op!r} is for bools and integers, not {type_name(dtype)}; pass `buf != 0`")
        reducer = Reducer(kernels.find(_BOOL, _LOGICAL[name]))
        return Reduction(name, reducer, _BOOL, None if dtype == _BOOL else "bool", False)
    if name == "avg" and dtype.kind in "biu":
        raise TypeError(
            f"op={op!r} is not defined for {dtype}; convert it to a float type, or take the sum and divide it"
        )
    # The sum of float16 values overflows long before their mean does.
    widens |= name == "avg" and dtype == np.float16
    working = _FLOAT32 if widens else dtype
    return Reduction(
        name, Reducer(kernels.find(working, name)), working, "float32" if widens else None, name == "avg"
    )


_named_reduction = functools.lru_cache(maxsize=256)(_reduction)


def without_wrapping(reduction: Reduction) -> Reduction:
    """The sum or product of Python's ints, for ranks that cannot refuse a large one beforehand."""
    combine = operator.add if reduction.name == "sum" else operator.mul

    def exactly(a: NDArray[Any], b: NDArray[Any], out: NDArray[Any]) -> None:
        total, limits = combine(a.item(), b.item()), np.iinfo(out.dtype)
        if not limits.min <= total <= limits.max:
            raise ValueError(
                f"the {reduction.name} of the ranks' ints does not fit 64 bits; "
                "pass floats, or np.int64 if it may wrap"
            )
        out[...] = total

    return reduction._replace(reducer=Reducer(exactly))


def _takes_no_out(op: object) -> bool:
    """Those that people try: Python's `max` or `operator.add`, `MPI.SUM`, or torch's `ReduceOp`."""
    if isinstance(op, BuiltinFunctionType):
        return op.__module__ in ("builtins", "_operator")
    return type(op).__module__ in ("mpi4py.MPI", "torch._C._distributed_c10d")


def _name_function(op: object) -> str:
    """What ranks compare of a function: nothing that varies with its place, its process or Python."""
    while isinstance(op, functools.partial):
        op = op.func
    name = str(getattr(op, "__name__", type(op).__name__))
    if name == "<lambda>" and (code := getattr(op, "__code__", None)):
        return f"lambda using {_uses(code)}"
    return name


@functools.lru_cache(maxsize=256)
def _uses(code: CodeType) -> str:
    # Indexing is a BINARY_OP in some versions of Python only.
    operators = {step.argrepr for step in dis.get_instructions(code) if step.opname == "BINARY_OP"} - {"[]"}
    attributes = {step.argval for step in dis.get_instructions(code) if step.opname in _LOOK_UPS}
    return " ".join(sorted(operators | attributes)) or "no attribute or operator"


def _asks_for_float32(accumulate: Any, dtype: np.dtype[Any]) -> bool:
    if accumulate is None:
        return False
    # Torch's types print as "torch.float32", and NumPy's scalar types have names.
    name = str(getattr(accumulate, "__name__", accumulate)).strip().lower().removeprefix("torch.")
    if name == type_name(dtype):
        return False
    if name != "float32":
        raise ValueError(f"accumulate={accumulate!r:.80} is not supported; give 'float32', or leave it out")
    if type_name(dtype) not in _HALF_TYPES or not dtype.isnative:
        raise TypeError(f"accumulate='float32' is for float16 and bfloat16, not {dtype}; leave it out")
    return True
