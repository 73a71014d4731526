"""The collectives that only move data, in pieces of one size."""

from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Unpack, overload

from numpy.typing import NDArray

from aiocoll._collectives import (
    fused,
    gather,
    spread,
)
from aiocoll._collectives.refusals import collective
from aiocoll._collectives.stream import Stream, broadcast_stream
from aiocoll._context.base import Base
from aiocoll._context.types import Array, Buffer, Element, Nest, Options, Started, Tag, Timeout
from aiocoll._engine.entry import cached_collective


class MovingCalls(Base):
    @cached_collective
    @collective
    def barrier(self, *, tag: Tag = 0, timeout: Timeout = None, algorithm: str = "auto") -> Started[None]:
        """Wait until every rank has made this call."""
        return self._collective(spread.barrier, tag, timeout, algorithm)

    @cached_collective
    @collective
    def broadcast(
        self,
        buf: Buffer,
        root: int = 0,
        *,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Buffer]:
        """Overwrite every rank's `buf` with the root's, and return `buf`.

        A number or a JAX array cannot be overwritten, so a new one is returned. The other ranks then pass any
        value of the same type and shape.
        """
        return self._collective(spread.broadcast, tag, timeout, buf, root, algorithm, stream=stream)

    @overload
    def broadcast_many(self, arrays: Nest, root: int = ..., **options: Unpack[Options]) -> Started[Nest]: ...
    @overload
    def broadcast_many(
        self, arrays: Iterable[object], root: int = ..., **options: Unpack[Options]
    ) -> Started[Any]: ...
    @collective
    def broadcast_many(
        self,
        arrays: Iterable[object] | Mapping[Any, object],
        root: int = 0,
        *,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """Do a `broadcast` of each array of a list or dict, in one call, and return `arrays`.

        It takes nested containers, numbers and JAX arrays as `allreduce_many` does.
        """
        return self._collective(fused.broadcast_many, tag, timeout, arrays, root, algorithm, stream=stream)

    @collective
    def broadcast_stream(
        self,
        items: Iterable[tuple[str, object]]
        | AsyncIterable[tuple[str, object]]
        | Mapping[str, object]
        | None = None,
        root: int = 0,
        *,
        out: Mapping[str, object] | None = None,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Stream:
        """Send the root's named arrays to all ranks, one after another. It returns a `Stream` at once.

        The root passes a dict, or an iterable or async iterable of `(name, array)`. Other ranks pass None,
        and need not know the names or shapes. They get new arrays, or have `out[name]` filled in place.

        The whole stream is one collective, with one `timeout`. An array on a GPU is ordered after the work
        that is on the CUDA `stream` when that array's turn comes.
        """
        result = Stream.__new__(Stream)
        result._operation = self._collective(
            broadcast_stream, tag, timeout, result, items, root, out, like, stream, algorithm
        )
        return result

    @overload
    def allgather(
        self, buf: NDArray[Element], *, out: None = ..., **options: Unpack[Options]
    ) -> Started[NDArray[Element]]: ...
    @overload
    def allgather(self, buf: Array, *, out: None = ..., **options: Unpack[Options]) -> Started[Array]: ...
    @overload
    def allgather(self, buf: object, *, out: Array, **options: Unpack[Options]) -> Started[Array]: ...
    @overload
    def allgather(self, buf: object, *, out: object = ..., **options: Unpack[Options]) -> Started[Any]: ...
    @cached_collective
    @collective
    def allgather(
        self,
        buf: object,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """Return every rank's `buf`, stacked into an array of shape `(size, *buf.shape)`.

        `out` may have that shape, be flat, have its first two axes joined, or be a list of one array for each
        rank. `buf` may be a part of `out`.
        """
        return self._collective(gather.allgather, tag, timeout, buf, out, algorithm, stream=stream)

    @overload
    def gather(
        self, buf: NDArray[Element], root: int = ..., *, out: None = ..., **options: Unpack[Options]
    ) -> Started[NDArray[Element] | None]: ...
    @overload
    def gather(
        self, buf: Array, root: int = ..., *, out: None = ..., **options: Unpack[Options]
    ) -> Started[Array | None]: ...
    @overload
    def gather(
        self, buf: object, root: int = ..., *, out: Array, **options: Unpack[Options]
    ) -> Started[Array | None]: ...
    @overload
    def gather(
        self, buf: object, root: int = ..., *, out: object = ..., **options: Unpack[Options]
    ) -> Started[Any]: ...
    @cached_collective
    @collective
    def gather(
        self,
        buf: object,
        root: int = 0,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """Collect every rank's `buf` as `allgather` does, but only on `root`. Other ranks get None.

        Their `out` is ignored.
        """
        return self._collective(gather.gather, tag, timeout, buf, root, out, algorithm, stream=stream)

    @overload
    def scatter(
        self,
        buf: NDArray[Element],
        root: int = ...,
        *,
        like: None = ...,
        out: None = ...,
        **options: Unpack[Options],
    ) -> Started[NDArray[Element]]: ...
    @overload
    def scatter(
        self, buf: Array, root: int = ..., *, like: None = ..., out: None = ..., **options: Unpack[Options]
    ) -> Started[Array]: ...
    @overload
    def scatter(
        self, buf: object, root: int = ..., *, like: None = ..., out: Array, **options: Unpack[Options]
    ) -> Started[Array]: ...
    @overload
    def scatter(
        self, buf: object, root: int = ..., *, out: None = ..., like: Array, **options: Unpack[Options]
    ) -> Started[Array]: ...
    @overload
    def scatter(
        self,
        buf: object,
        root: int = ...,
        *,
        out: object = ...,
        like: object = ...,
        **options: Unpack[Options],
    ) -> Started[Any]: ...
    @collective
    def scatter(
        self,
        buf: object,
        root: int = 0,
        *,
        out: object = None,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """Give each rank one row of the root's `buf`, and return this rank's row.

        The root's `buf` has a row for each rank. Other ranks pass None.
        """
        return self._collective(spread.scatter, tag, timeout, buf, root, out, like, algorithm, stream=stream)

    @overload
    def alltoall(
        self, buf: NDArray[Element], *, out: None = ..., **options: Unpack[Options]
    ) -> Started[NDArray[Element]]: ...
    @overload
    def alltoall(self, buf: Array, *, out: None = ..., **options: Unpack[Options]) -> Started[Array]: ...
    @overload
    def alltoall(self, buf: object, *, out: Array, **options: Unpack[Options]) -> Started[Array]: ...
    @overload
    def alltoall(self, buf: object, *, out: object = ..., **options: Unpack[Options]) -> Started[Any]: ...
    @cached_collective
    @collective
    def alltoall(
        self,
        buf: object,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """Send row `j` of `buf` to rank `j`, and return an array whose row `j` came from rank `j`.

        `buf` has a row for each rank. `out` may be `buf` itself.
        """
        return self._collective(gather.alltoall, tag, timeout, buf, out, algorithm, stream=stream)
