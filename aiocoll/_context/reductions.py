"""The collectives that reduce."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

from aiocoll._collectives import fused
from aiocoll._collectives import reduce as reducing
from aiocoll._collectives.operators import Op
from aiocoll._context.core import Buffer, Core, Out, Tag, Timeout, collective
from aiocoll._engine.operation import Operation
from aiocoll._engine.plans import repeatable


class Reductions(Core):
    @overload
    def allreduce(
        self,
        buf: Buffer,
        op: Op = ...,
        *,
        out: None = None,
        accumulate: Any = ...,
        stream: object = ...,
        tag: Tag = ...,
        timeout: Timeout = ...,
        algorithm: str = ...,
        base: int | None = ...,
    ) -> Operation[Buffer]: ...

    @overload
    def allreduce(
        self,
        buf: object,
        op: Op = ...,
        *,
        out: Out,
        accumulate: Any = ...,
        stream: object = ...,
        tag: Tag = ...,
        timeout: Timeout = ...,
        algorithm: str = ...,
        base: int | None = ...,
    ) -> Operation[Out]: ...

    @repeatable
    @collective
    def allreduce(
        self,
        buf: object,
        op: Op = "sum",
        *,
        out: object = None,
        accumulate: Any = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
        base: int | None = None,
    ) -> Operation[Any]:
        """Reduce every rank's `buf`, element by element. All ranks get the same bits.

        The result replaces `buf`, or goes to `out` and leaves `buf` as it was; that buffer is given back.
        `accumulate="float32"` keeps 16-bit floats in float32 until the end. `base` is for "bcube".
        """
        return self._collective(
            reducing.allreduce, tag, timeout, buf, op, out, accumulate, algorithm, base, stream=stream
        )

    @repeatable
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
    ) -> Operation[Any]:
        """As `allreduce` on the root. Elsewhere it gives None, and touches neither `buf` nor `out`."""
        return self._collective(
            reducing.reduce, tag, timeout, buf, root, op, out, accumulate, algorithm, stream=stream
        )

    @repeatable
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
    ) -> Operation[Any]:
        """Reduce every rank's `buf`, and give this rank its `counts[rank]` rows of the result.

        By default the rows are cut as `np.array_split` cuts. `buf` is unchanged unless `out` is a view of it.
        """
        return self._collective(
            reducing.reduce_scatter, tag, timeout, buf, op, counts, out, accumulate, algorithm, stream=stream
        )

    @repeatable
    @collective
    def scan(
        self,
        buf: object,
        op: Op = "sum",
        *,
        out: object = None,
        accumulate: Any = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Replace `buf`, or fill `out`, with the reduction over ranks 0 to this one, and give it."""
        return self._collective(
            reducing.scan, tag, timeout, buf, op, out, accumulate, algorithm, stream=stream
        )

    @collective
    def allreduce_many(
        self,
        arrays: Iterable[object] | Mapping[Any, object],
        op: Op = "sum",
        *,
        accumulate: Any = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
        base: int | None = None,
    ) -> Operation[Any]:
        """`allreduce` each array of a list, or of a dict by key, in place and in one call. Gives `arrays`."""
        return self._collective(
            fused.allreduce_many, tag, timeout, arrays, op, accumulate, algorithm, base, stream=stream
        )
