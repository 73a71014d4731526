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
    Nest,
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
        """Combine every rank's `buf`, element by element, and return the result on all ranks.

        The result overwrites `buf`, or goes to `out` and leaves `buf` as it was. A number or a JAX array
        cannot be overwritten, so a new one is returned. All ranks get the same bits.

        Args:
            op: "sum", "mean", "min", "max", or another `Op`.
            accumulate: "float32" keeps 16-bit floats in float32 until the end.
            compress: "bfloat16" or "int8" rounds the data that leaves a host, for a sum or mean of floats.
            residual: A `Residual`, which carries the rounding error of `compress` into the next call.
            base: The number of ranks that exchange in each step of the algorithm "bcube".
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
        """Combine every rank's `buf` as `allreduce` does, but return the result only on `root`.

        Other ranks get None, and their `buf` and `out` are not changed.
        """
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
        """Combine every rank's `buf` as `allreduce` does, and return this rank's share of the result.

        Rank `r` gets `counts[r]` rows. By default the rows are shared out as by `np.array_split`. `buf` is
        not changed, unless `out` is a view of it.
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
        """Combine the `buf` of ranks 0 to this one, as `allreduce` does for all, and return the result.

        With `exclusive=True` this rank's own `buf` is left out, and rank 0 gets the identity of `op`, such as
        0 for a sum.
        """
        options = accumulate, algorithm, exclusive
        return self._collective(reduce.scan, tag, timeout, buf, op, out, *options, stream=stream)

    @overload
    def allreduce_many(
        self, arrays: Nest, op: Op = ..., **options: Unpack[AllreduceOptions]
    ) -> Started[Nest]: ...
    @overload
    def allreduce_many(
        self, arrays: Iterable[object], op: Op = ..., **options: Unpack[AllreduceOptions]
    ) -> Started[Any]: ...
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
        """Do an `allreduce` in place on each array of a list or dict, in one call, and return `arrays`.

        Lists pair up across ranks by position, and dicts by key. Dicts, lists and tuples may be nested, and
        may hold numbers and JAX arrays. The result is then a new container of the same form, with new values
        for those. Arrays that share memory are refused.
        """
        options = accumulate, algorithm, base, compress, residual
        return self._collective(fused.allreduce_many, tag, timeout, arrays, op, *options, stream=stream)
