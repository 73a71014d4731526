"""Messages between two ranks. A `dst` or `src` of `NOBODY` makes that half of a call do nothing."""

import json
from collections.abc import Iterable

from aiocoll._collectives import (
    messages,
    object_pieces,
    scattered,
)
from aiocoll._collectives.arguments import check_rank
from aiocoll._collectives.messages import Message
from aiocoll._collectives.objects import Codec
from aiocoll._collectives.wildcards import ANY, NOBODY, AnyTag, Nobody
from aiocoll._context.base import Base
from aiocoll._context.types import (
    Started,
    Tag,
    Timeout,
)
from aiocoll._engine.entry import cached_message
from aiocoll_transports.protocol.matching.ledger import MESSAGE, WILDCARD, encode_tag


def _receiving(tag: object) -> object:
    """Only a receive may have `ANY`."""
    return WILDCARD if tag is ANY else tag


class MessageCalls(Base):
    @cached_message
    def send(
        self,
        buf: object,
        dst: int | Nobody,
        *,
        rows: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Started[None]:
        """Send `buf` to rank `dst`. Ends once `buf` may be reused, which may be only after the `recv`.

        With `rows`, a list or array of indices, it sends `buf[rows]` from where those lie.
        """
        if rows is not None:
            return self._message(scattered.send_rows, tag, timeout, buf, dst, rows, stream=stream)
        return self._message(messages.send, tag, timeout, buf, dst, stream=stream)

    @cached_message
    def recv(
        self,
        buf: object = None,
        src: int | Nobody | None = None,
        *,
        rows: object = None,
        like: object = None,
        stream: object = None,
        tag: Tag | AnyTag = 0,
        timeout: Timeout = None,
    ) -> Started[Message]:
        """Receive the next message of this tag from `src`, or from anyone. Cancelling loses no message.

        `buf` must have the sender's shape and type, or with `rows`, `buf[rows]` must. Without it an array is
        allocated, of `like`'s kind. With `tag=ANY`, the result's `.tag` says which it was.
        """
        if rows is not None:
            return self._message(scattered.recv_rows, _receiving(tag), timeout, buf, src, rows, stream=stream)
        return self._message(messages.recv, _receiving(tag), timeout, buf, src, like, stream=stream)

    def sendrecv(
        self,
        sendbuf: object,
        dst: int | Nobody,
        recvbuf: object = None,
        src: int | Nobody | None = None,
        *,
        like: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Started[Message]:
        """`send` and `recv` at once, which cannot deadlock. The buffers may be the same."""
        return self._message(messages.sendrecv, tag, timeout, sendbuf, dst, recvbuf, src, like, stream=stream)

    def send_many(
        self,
        arrays: Iterable[object],
        dst: int | Nobody,
        *,
        rows: object = None,
        stream: object = None,
        tag: Tag = 0,
        timeout: Timeout = None,
    ) -> Started[None]:
        """Send a list of arrays, or these `rows` of each, as one message for `recv_many`."""
        return self._message(scattered.send_many, tag, timeout, arrays, dst, rows, stream=stream)

    def recv_many(
        self,
        arrays: Iterable[object],
        src: int | Nobody | None = None,
        *,
        rows: object = None,
        stream: object = None,
        tag: Tag | AnyTag = 0,
        timeout: Timeout = None,
    ) -> Started[Message]:
        """Receive a message of `send_many` into arrays of the same types and shapes, or into their `rows`."""
        return self._message(scattered.recv_many, _receiving(tag), timeout, arrays, src, rows, stream=stream)

    def send_object(
        self, obj: object, dst: int | Nobody, *, codec: Codec = json, tag: Tag = 0, timeout: Timeout = None
    ) -> Started[None]:
        """Send `obj` as `codec` encodes it now, in at most 256 MiB, for `recv_object`."""
        return self._message(object_pieces.send_object, tag, timeout, obj, dst, codec)

    def recv_object(
        self,
        src: int | Nobody | None = None,
        *,
        codec: Codec = json,
        tag: Tag | AnyTag = 0,
        timeout: Timeout = None,
    ) -> Started[Message]:
        """Receive a message of `send_object`, which must have used the same `codec`."""
        return self._message(object_pieces.recv_object, _receiving(tag), timeout, src, codec)

    def abandon(self, peer: int | Nobody, tag: Tag) -> None:
        """End the messages of this tag between this rank and `peer`, both ways. It does not wait.

        On both ranks, calls under way raise `AbortedError`, and messages that wait for a receive are dropped.
        Later calls raise too, for the last 4,096 such tags. So do not use the tag again.
        """
        self._executor.check_usable()
        if peer is not NOBODY:
            channel = self._comm.channels[check_rank(peer, "peer", self.size)]
            self._comm.abandoned_tags.abandon(channel, encode_tag(MESSAGE, tag))
