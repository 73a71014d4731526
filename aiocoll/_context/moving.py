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
from aiocoll._context.types import Array, Buffer, Element, Options, Started, Tag, Timeout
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
        """Fill every rank's `buf` with the root's, and return `buf`.

        For a number or a JAX array it returns a new one. Other ranks then pass any value of the same type.
        """
        return self._collective(spread.broadcast, tag, timeout, buf, root, algorithm, stream=stream)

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
        """`broadcast` each array of a list, or of a dict by key, in one call. Returns `arrays`.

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
        """Send the root's `(name, array)` pairs to all ranks, which take them from the `Stream` in turn.

        Other ranks pass None, and get new arrays of `like`'s kind, or `out[name]` filled in place. The
        whole stream is one call, with one place in the order and one `timeout`. An array on a GPU follows
        the CUDA `stream` as it stands when that array's turn comes.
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
        """Return every rank's `buf`, as an array of shape `(size, *buf.shape)`.

        `out` may also be flat, joined along the first axis, or a list of arrays, and may contain `buf`.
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
        """As `allgather` on the root. Elsewhere it returns None, and does not touch `out`."""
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
        """Return row `rank` of the root's `buf`, of shape `(size, …)`.

        Other ranks pass None, and get an array of `like`'s kind unless they pass `out`.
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
        """Send row `j` of `buf` to rank `j`, and return what came, a row from each. `out` may be `buf`."""
        return self._collective(gather.alltoall, tag, timeout, buf, out, algorithm, stream=stream)
