"""The collectives that only move data. Pieces are cut along the first axis, and counts are in rows."""

import json
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any

from aiocoll._collectives import fused, objects, ragged
from aiocoll._collectives import gather as gathering
from aiocoll._collectives import spread as spreading
from aiocoll._collectives.objects import Codec
from aiocoll._collectives.ragged import Ragged
from aiocoll._collectives.stream import Stream, broadcast_stream
from aiocoll._context.core import Buffer, Core, Tag, Timeout, collective
from aiocoll._engine.operation import Operation
from aiocoll._engine.plans import repeatable


class Movements(Core):
    @repeatable
    @collective
    def barrier(self, *, tag: Tag = 0, timeout: Timeout = None, algorithm: str = "auto") -> Operation[None]:
        """Wait until every rank has made this call."""
        return self._collective(spreading.barrier, tag, timeout, algorithm)

    @repeatable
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
    ) -> Operation[Buffer]:
        """Fill every rank's `buf` with the root's, and give `buf`."""
        return self._collective(spreading.broadcast, tag, timeout, buf, root, algorithm, stream=stream)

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
    ) -> Operation[Any]:
        """`broadcast` each array of a list, or of a dict by key, in one call. Gives `arrays`."""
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

    @repeatable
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
    ) -> Operation[Any]:
        """Give every rank's `buf`, as an array of shape `(size, *buf.shape)`.

        `out` may also be flat, joined along the first axis, or a list of arrays, and may contain `buf`.
        """
        return self._collective(gathering.allgather, tag, timeout, buf, out, algorithm, stream=stream)

    @repeatable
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
    ) -> Operation[Any]:
        """As `allgather` on the root. Elsewhere it gives None, and does not touch `out`."""
        return self._collective(gathering.gather, tag, timeout, buf, root, out, algorithm, stream=stream)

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
    ) -> Operation[Any]:
        """Give row `rank` of the root's `buf`, of shape `(size, …)`.

        Other ranks pass None, and get an array of `like`'s kind unless they pass `out`.
        """
        return self._collective(
            spreading.scatter, tag, timeout, buf, root, out, like, algorithm, stream=stream
        )

    @repeatable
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
    ) -> Operation[Any]:
        """Send row `j` of `buf` to rank `j`, and give what came, a row for each rank. `out` may be `buf`."""
        return self._collective(gathering.alltoall, tag, timeout, buf, out, algorithm, stream=stream)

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
    ) -> Operation[Ragged]:
        """Give every rank's rows, end to end, and how many each had. `out` may have rows to spare."""
        return self._collective(ragged.allgatherv, tag, timeout, buf, out, algorithm, stream=stream)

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
    ) -> Operation[Ragged | None]:
        """As `allgatherv` on the root. Elsewhere it gives None, and does not touch `out`."""
        return self._collective(ragged.gatherv, tag, timeout, buf, root, out, algorithm, stream=stream)

    @collective
    def scatterv(
        self,
        buf: object,
        counts: Iterable[int] | None,
        root: int = 0,
        *,
        out: object = None,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Give this rank's `counts[rank]` rows of the root's `buf`.

        Other ranks pass None for both. `out` may have rows to spare; else the result is of `like`'s kind.
        """
        return self._collective(
            spreading.scatterv, tag, timeout, buf, counts, root, out, like, algorithm, stream=stream
        )

    @collective
    def alltoallv(
        self,
        buf: object,
        counts: Iterable[int],
        *,
        out: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Ragged]:
        """Send `counts[j]` rows of `buf` to rank `j`, and give what came. `out` may have rows to spare."""
        return self._collective(ragged.alltoallv, tag, timeout, buf, counts, out, algorithm, stream=stream)

    @collective
    def broadcast_object(
        self,
        obj: object = None,
        root: int = 0,
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[Any]:
        """Give the root's `obj`, as `codec` decodes it on every rank. Encoded, it may take 256 MiB."""
        return self._collective(objects.broadcast_object, tag, timeout, obj, root, codec, algorithm)

    @collective
    def allgather_object(
        self,
        obj: object,
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Operation[list[Any]]:
        """Give a list of every rank's `obj`, as `codec` decodes it. Encoded, each may take 256 MiB."""
        return self._collective(objects.allgather_object, tag, timeout, obj, codec, algorithm)
