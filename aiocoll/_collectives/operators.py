"""A call's `op` and `accumulate`, checked against its type."""

import dis
import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from aiocoll._gpu.work import DeviceWork
from aiocoll.algorithms import Group, Span
from aiocoll_transports.devices import kernels
from aiocoll_transports.devices.dtypes import is_packed, type_name
from aiocoll_transports.devices.span import Reducer

Op: TypeAlias = str | Callable[..., object]

_FLOAT32 = np.dtype(np.float32)
_HALF_TYPES = ("float16", "bfloat16")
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
    if isinstance(op, str):
        name = op.strip().lower()
    elif callable(op):
        name = f"<{_name_function(op)}>"
    else:
        raise TypeError(f"op={op!r:.80} is neither a name such as 'sum' nor a function op(a, b, out=…)")
    # The sum of float16 values overflows long before their mean does.
    widens = _asks_for_float32(accumulate, dtype) or (name == "avg" and dtype == np.float16)
    working = _FLOAT32 if widens else dtype
    reducer = Reducer(op if callable(op) else kernels.find(working, name))
    return Reduction(name, reducer, working, "float32" if widens else None, name == "avg")


_named_reduction = functools.lru_cache(maxsize=256)(_reduction)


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
