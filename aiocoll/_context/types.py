"""The types in the signatures of a context's calls."""

from collections.abc import Coroutine, Mapping
from typing import Any, Literal, Protocol, TypeAlias, TypedDict, TypeVar

import numpy as np

from aiocoll._collectives.residual import Residual
from aiocoll._settings import Duration

_T = TypeVar("_T")

Started: TypeAlias = Coroutine[Any, Any, _T]
"""An `Operation`. mypy and pyright report a forgotten `await` for this very type, but not for subclasses."""

Tag: TypeAlias = int | str
Timeout: TypeAlias = Duration | None
Mean: TypeAlias = Literal["mean", "avg"]


class _Exporter(Protocol):
    def __dlpack_device__(self) -> Any: ...


Array = TypeVar("Array", bound=_Exporter)
"""Of a library that aiocoll makes results for."""
Element = TypeVar("Element", bound=np.generic)
Buffer = TypeVar("Buffer")
Out = TypeVar("Out")
Nest = TypeVar("Nest", bound=Mapping[Any, Any] | list[Any] | tuple[Any, ...])


class Options(TypedDict, total=False):
    stream: object
    tag: Tag
    timeout: Timeout
    algorithm: str


class ReduceOptions(Options, total=False):
    accumulate: Any


class ScanOptions(ReduceOptions, total=False):
    exclusive: bool


class AllreduceOptions(ReduceOptions, total=False):
    compress: str | None
    residual: Residual | None
    base: int | None
