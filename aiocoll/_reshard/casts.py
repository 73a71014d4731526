"""Which types may be sent as which, and the conversion."""

import contextlib
from functools import lru_cache
from typing import Any

import numpy as np

from aiocoll._buffers import parse
from aiocoll_transports.devices import kernels
from aiocoll_transports.devices.dtypes import is_packed, numpy_type, same_type, type_name
from aiocoll_transports.devices.memory import Array


@lru_cache(256)
def dtype_of(spelling: str) -> np.dtype[Any]:
    return parse(spelling)[0]


@lru_cache(256)
def can_cast(had: str, wanted: str) -> bool:
    """Between floats, which round; otherwise only between numbers, and where NumPy calls it safe."""
    source, target = dtype_of(had), dtype_of(wanted)
    if had == wanted or (_is_float(source) and _is_float(target)):
        return True
    return source.kind in "biufc" and target.kind in "biufc" and np.can_cast(source, target)


def _is_float(dtype: np.dtype[Any]) -> bool:
    return not is_packed(dtype) and type_name(dtype).startswith(("float", "bfloat"))


def convert(target: Array, source: Array) -> None:
    """Copy between host arrays of one shape, rounding to nearest."""
    if same_type(target.dtype, source.dtype):
        np.copyto(target, source.view(target.dtype))
    elif target.flags.c_contiguous and _has_kernel(target.dtype, source.dtype):
        kernels.convert(target, np.ascontiguousarray(source))
    else:
        target, source = (array.view(numpy_type(array.dtype)) for array in (target, source))
        with np.errstate(all="ignore"):
            if not np.can_cast(source.dtype, target.dtype, "unsafe"):  # two of ml_dtypes' own
                source = source.astype(np.float32)
            np.copyto(target, source, "unsafe")


@lru_cache(256)
def _has_kernel(target: np.dtype[Any], source: np.dtype[Any]) -> bool:
    with contextlib.suppress(TypeError):
        return bool(kernels.find_cast(target, source))
    return False
