"""The collectives that reduce."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack, overload

from numpy.typing import NDArray

from aiocoll._collectives import (
    fused,
    reduce,
)
from aiocoll._collectives.operators import Op
from aiocoll._collectives.refusals import collective
from aiocoll._collectives.residual import Residual
from aiocoll._context.base import Base
from aiocoll._context.types import (
    AllreduceOptions,
    Array,
    Buffer,
    Element,
    Mean,
    Out,
    ReduceOptions,
    ScanOptions,
    Started,
    Tag,
    Timeout,
)
from aiocoll._engine.entry import cached_collective


class ReducingCalls(Base):
    @overload
    def allreduce(  # type: ignore[overload-overlap]
        self, buf: int, op: Mean, *, out: None = ..., **options: Unpack[AllreduceOptions]
    ) -> Started[float]: ...
    @overload
    def allreduce(
        self, buf: int, op: Op = ..., *, out: None = ..., **options: Unpack[AllreduceOptions]
    ) -> Started[int]: ...
    @overload
    def allreduce(
        self, buf: Buffer, op: Op = ..., *, out: None = ..., **options: Unpack[AllreduceOptions]
    ) -> Started[Buffer]: ...
    @overload
    def allreduce(
        self, buf: object, op: Op = ..., *, out: Out, **options: Unpack[AllreduceOptions]
    ) -> Started[Out]: ...
    @cached_collective
    @collective
    def allreduce(
        self,
        buf: object,
        op: Op = "sum",
        *,
        out: object = None,
        accumulate: Any = None,
        compress: str | None = None,
        residual: Residual | None = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
        base: int | None = None,
    ) -> Started[Any]:
        """Reduce every rank's `buf`, element by element. All ranks get the same bits.

        The result replaces `buf`, or goes to `out` and leaves `buf` as it was; that buffer is returned.
        A number or a JAX array cannot be replaced, so a new one is returned.
        `accumulate="float32"` keeps 16-bit floats in float32 until the end. `base` is for "bcube".
        `compress="bfloat16"` or `"int8"` rounds what leaves a host, for a sum or mean of floats. A `residual`
        carries the rounding error into the next call.
        """
        options = accumulate, algorithm, base, compress, residual
        return self._collective(reduce.allreduce, tag, timeout, buf, op, out, *options, stream=stream)

    @overload
    def reduce(
        self, buf: Array, root: int = ..., op: Op = ..., *, out: None = ..., **options: Unpack[ReduceOptions]
    ) -> Started[Array | None]: ...
    @overload
    def reduce(
        self,
        buf: object,
        root: int = ...,
        op: Op = ...,
        *,
        out: object = ...,
        **options: Unpack[ReduceOptions],
    ) -> Started[Any]: ...
    @cached_collective
    @collective
    def reduce(
        self,
        buf: object,
        root: int = 0,
        op: Op = "sum",
        *,
        out: object = None,
        accumulate: Any = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """As `allreduce` on the root. Elsewhere it returns None, and touches neither `buf` nor `out`."""
        return self._collective(
            reduce.reduce, tag, timeout, buf, root, op, out, accumulate, algorithm, stream=stream
        )

    @overload
    def reduce_scatter(
        self,
        buf: NDArray[Element],
        op: Op = ...,
        *,
        counts: Iterable[int] | None = ...,
        out: None = ...,
        **options: Unpack[ReduceOptions],
    ) -> Started[NDArray[Element]]: ...
    @overload
    def reduce_scatter(
        self,
        buf: Array,
        op: Op = ...,
        *,
        counts: Iterable[int] | None = ...,
        out: None = ...,
        **options: Unpack[ReduceOptions],
    ) -> Started[Array]: ...
    @overload
    def reduce_scatter(
        self,
        buf: object,
        op: Op = ...,
        *,
        counts: Iterable[int] | None = ...,
        out: Array,
        **options: Unpack[ReduceOptions],
    ) -> Started[Array]: ...
    @overload
    def reduce_scatter(
        self,
        buf: object,
        op: Op = ...,
        *,
        counts: Iterable[int] | None = ...,
        out: object = ...,
        **options: Unpack[ReduceOptions],
    ) -> Started[Any]: ...
    @cached_collective
    @collective
    def reduce_scatter(
        self,
        buf: object,
        op: Op = "sum",
        *,
        counts: Iterable[int] | None = None,
        out: object = None,
        accumulate: Any = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """Reduce every rank's `buf`, and return this rank its `counts[rank]` rows of the result.

        By default the rows are cut as `np.array_split` cuts. `buf` is unchanged unless `out` is a view of it.
        """
        return self._collective(
            reduce.reduce_scatter, tag, timeout, buf, op, counts, out, accumulate, algorithm, stream=stream
        )

    @overload
    def scan(  # type: ignore[overload-overlap]
        self, buf: int, op: Mean, *, out: None = ..., **options: Unpack[ScanOptions]
    ) -> Started[float]: ...
    @overload
    def scan(
        self, buf: int, op: Op = ..., *, out: None = ..., **options: Unpack[ScanOptions]
    ) -> Started[int]: ...
    @overload
    def scan(
        self, buf: Buffer, op: Op = ..., *, out: None = ..., **options: Unpack[ScanOptions]
    ) -> Started[Buffer]: ...
    @overload
    def scan(
        self, buf: object, op: Op = ..., *, out: Out, **options: Unpack[ScanOptions]
    ) -> Started[Out]: ...
    @cached_collective
    @collective
    def scan(
        self,
        buf: object,
        op: Op = "sum",
        *,
        out: object = None,
        accumulate: Any = None,
        exclusive: bool = False,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """As `allreduce`, over ranks 0 to this one.

        With `exclusive=True` this rank's own `buf` is left out, and rank 0 gets the identity of `op`.
        """
        options = accumulate, algorithm, exclusive
        return self._collective(reduce.scan, tag, timeout, buf, op, out, *options, stream=stream)

    @collective
    def allreduce_many(
        self,
        arrays: Iterable[object] | Mapping[Any, object],
        op: Op = "sum",
        *,
        accumulate: Any = None,
        compress: str | None = None,
        residual: Residual | None = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
        base: int | None = None,
    ) -> Started[Any]:
        """`allreduce` each array of a list, or of a dict by key, in place, in one call. Returns `arrays`.

        Dicts, lists and tuples may be nested, and may hold numbers and JAX arrays. It then returns a new
        container of the same form, with new values for those.
        """
        options = accumulate, algorithm, base, compress, residual
        return self._collective(fused.allreduce_many, tag, timeout, arrays, op, *options, stream=stream)
