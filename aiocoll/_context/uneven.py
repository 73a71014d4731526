"""The collectives whose pieces differ in length. Counts are in rows, along the first axis."""

from collections.abc import Iterable, Sequence
from typing import Any, Unpack, overload

from numpy.typing import NDArray

from aiocoll._collectives import (
    spread,
    uneven,
)
from aiocoll._collectives.ragged import Ragged
from aiocoll._collectives.refusals import collective
from aiocoll._context.base import Base
from aiocoll._context.types import Array, Element, Options, Started, Tag, Timeout


class UnevenCalls(Base):
    @overload
    def allgatherv(
        self, buf: NDArray[Element], *, out: None = ..., **options: Unpack[Options]
    ) -> Started[Ragged[NDArray[Element]]]: ...
    @overload
    def allgatherv(
        self, buf: Array, *, out: None = ..., **options: Unpack[Options]
    ) -> Started[Ragged[Array]]: ...
    @overload
    def allgatherv(
        self, buf: object, *, out: Array, **options: Unpack[Options]
    ) -> Started[Ragged[Array]]: ...
    @overload
    def allgatherv(
        self, buf: object, *, out: object = ..., **options: Unpack[Options]
    ) -> Started[Ragged[Any]]: ...
    @collective
    def allgatherv(
        self,
        buf: object,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Ragged[Any]]:
        """Return every rank's rows, end to end, and how many each had. `out` may have rows to spare."""
        return self._collective(uneven.allgatherv, tag, timeout, buf, out, algorithm, stream=stream)

    @overload
    def gatherv(
        self, buf: NDArray[Element], root: int = ..., *, out: None = ..., **options: Unpack[Options]
    ) -> Started[Ragged[NDArray[Element]] | None]: ...
    @overload
    def gatherv(
        self, buf: Array, root: int = ..., *, out: None = ..., **options: Unpack[Options]
    ) -> Started[Ragged[Array] | None]: ...
    @overload
    def gatherv(
        self, buf: object, root: int = ..., *, out: Array, **options: Unpack[Options]
    ) -> Started[Ragged[Array] | None]: ...
    @overload
    def gatherv(
        self, buf: object, root: int = ..., *, out: object = ..., **options: Unpack[Options]
    ) -> Started[Ragged[Any] | None]: ...
    @collective
    def gatherv(
        self,
        buf: object,
        root: int = 0,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Ragged[Any] | None]:
        """As `allgatherv` on the root. Elsewhere it returns None, and does not touch `out`."""
        return self._collective(uneven.gatherv, tag, timeout, buf, root, out, algorithm, stream=stream)

    @overload
    def scatterv(
        self,
        buf: NDArray[Element] | Sequence[NDArray[Element]],
        counts: Iterable[int] | None = ...,
        root: int = ...,
        *,
        like: None = ...,
        out: None = ...,
        **options: Unpack[Options],
    ) -> Started[NDArray[Element]]: ...
    @overload
    def scatterv(
        self,
        buf: Array | Sequence[Array],
        counts: Iterable[int] | None = ...,
        root: int = ...,
        *,
        like: None = ...,
        out: None = ...,
        **options: Unpack[Options],
    ) -> Started[Array]: ...
    @overload
    def scatterv(
        self,
        buf: object,
        counts: Iterable[int] | None = ...,
        root: int = ...,
        *,
        like: None = ...,
        out: Array,
        **options: Unpack[Options],
    ) -> Started[Array]: ...
    @overload
    def scatterv(
        self,
        buf: object,
        counts: Iterable[int] | None = ...,
        root: int = ...,
        *,
        out: None = ...,
        like: Array,
        **options: Unpack[Options],
    ) -> Started[Array]: ...
    @overload
    def scatterv(
        self,
        buf: object,
        counts: Iterable[int] | None = ...,
        root: int = ...,
        *,
        out: object = ...,
        like: object = ...,
        **options: Unpack[Options],
    ) -> Started[Any]: ...
    @collective
    def scatterv(
        self,
        buf: object,
        counts: Iterable[int] | None = None,
        root: int = 0,
        *,
        out: object = None,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """Return this rank's `counts[rank]` rows of the root's `buf`.

        In place of both, the root may pass a list of one array for each rank. Other ranks pass None.
        `out` may have rows to spare; else the result is of `like`'s kind.
        """
        return self._collective(
            spread.scatterv, tag, timeout, buf, counts, root, out, like, algorithm, stream=stream
        )

    @overload
    def alltoallv(
        self,
        buf: NDArray[Element] | Sequence[NDArray[Element]],
        counts: Iterable[int] | None = ...,
        *,
        out: None = ...,
        **options: Unpack[Options],
    ) -> Started[Ragged[NDArray[Element]]]: ...
    @overload
    def alltoallv(
        self,
        buf: Array | Sequence[Array],
        counts: Iterable[int] | None = ...,
        *,
        out: None = ...,
        **options: Unpack[Options],
    ) -> Started[Ragged[Array]]: ...
    @overload
    def alltoallv(
        self, buf: object, counts: Iterable[int] | None = ..., *, out: Array, **options: Unpack[Options]
    ) -> Started[Ragged[Array]]: ...
    @overload
    def alltoallv(
        self,
        buf: object,
        counts: Iterable[int] | None = ...,
        *,
        out: object = ...,
        **options: Unpack[Options],
    ) -> Started[Ragged[Any]]: ...
    @collective
    def alltoallv(
        self,
        buf: object,
        counts: Iterable[int] | None = None,
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Ragged[Any]]:
        """Send `counts[j]` rows of `buf` to rank `j`, and return what came. `out` may have rows to spare.

        In place of `buf` and `counts`, it takes a list of one array for each rank.
        """
        return self._collective(uneven.alltoallv, tag, timeout, buf, counts, out, algorithm, stream=stream)
