"""The collectives on Python objects."""

import json
from collections.abc import Iterable
from typing import Any

from aiocoll._collectives import (
    object_pieces,
    objects,
)
from aiocoll._collectives.objects import Codec
from aiocoll._collectives.refusals import collective
from aiocoll._context.base import Base
from aiocoll._context.types import (
    Started,
    Tag,
    Timeout,
)


class ObjectCalls(Base):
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
    ) -> Started[Any]:
        """Return the root's `obj` on every rank. The root too gets a copy that `codec` has decoded."""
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
    ) -> Started[list[Any]]:
        """Return a list of every rank's `obj`, by rank. Each is a copy that `codec` has decoded."""
        return self._collective(objects.allgather_object, tag, timeout, obj, codec, algorithm)

    @collective
    def gather_object(
        self,
        obj: object,
        root: int = 0,
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[list[Any] | None]:
        """Return a list of every rank's `obj` on `root`, and None on the other ranks."""
        return self._collective(object_pieces.gather_object, tag, timeout, obj, root, codec, algorithm)

    @collective
    def scatter_object(
        self,
        objs: Iterable[object] | None = None,
        root: int = 0,
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[Any]:
        """Give each rank one item of the root's `objs`, and return this rank's. Other ranks pass None."""
        return self._collective(object_pieces.scatter_object, tag, timeout, objs, root, codec, algorithm)

    @collective
    def alltoall_object(
        self,
        objs: Iterable[object],
        *,
        codec: Codec = json,
        tag: Tag = 0,
        timeout: Timeout = None,
        algorithm: str = "auto",
    ) -> Started[list[Any]]:
        """Send item `j` of `objs` to rank `j`, and return a list whose item `j` came from rank `j`."""
        return self._collective(object_pieces.alltoall_object, tag, timeout, objs, codec, algorithm)
