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
        """Return a `Ragged` of every rank's `buf`, where ranks may have different numbers of rows.

        They need not know each other's numbers. `out` may have more rows than are needed.
        """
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
        """Collect every rank's rows as `allgatherv` does, but only on `root`. Other ranks get None.

        Their `out` is ignored.
        """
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
        """Give rank `r` the next `counts[r]` rows of the root's `buf`, and return this rank's rows.

        In place of `buf` and `counts`, the root may pass a list of one array for each rank. Other ranks pass
        None. `out` may have more rows than are needed.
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
        """Send the next `counts[j]` rows of `buf` to each rank `j`, and return a `Ragged` of what arrived.

        In place of `buf` and `counts`, you may pass a list of one array for each rank. Ranks need not know
        how much they will receive. `out` may have more rows than are needed.
        """
        return self._collective(uneven.alltoallv, tag, timeout, buf, counts, out, algorithm, stream=stream)
