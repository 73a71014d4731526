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
        """Send `buf` to rank `dst`. The call ends when `buf` may be reused, which may be after the `recv`.

        With `rows`, a list or array of indices, it sends `buf[rows]`. Cancelling withdraws a message that has
        not gone yet, and does not tell `dst`, whose `recv` goes on waiting; `abandon` tells it.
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
        """Receive the next message with this tag from rank `src`, or from any rank. Returns a `Message`.

        `buf` must have the sender's shape and type; without it, a new array is made. With `rows`, a list or
        array of indices, the message goes into `buf[rows]`. `tag` may be `ANY`. Cancelling loses no message.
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
        """Send `sendbuf` to `dst` while receiving from `src`, and return the `Message` that was received.

        A ring of these calls cannot deadlock. `recvbuf` is as the `buf` of `recv`, and may be `sendbuf`.
        """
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
        """Receive a message from `send_many` into `arrays`, or into these `rows` of each.

        The types and shapes must be those that were sent. Returns a `Message`.
        """
        return self._message(scattered.recv_many, _receiving(tag), timeout, arrays, src, rows, stream=stream)

    def send_object(
        self, obj: object, dst: int | Nobody, *, codec: Codec = json, tag: Tag = 0, timeout: Timeout = None
    ) -> Started[None]:
        """Send `obj` to rank `dst`, for `recv_object`. It is encoded at once, so you may then change it."""
        return self._message(object_pieces.send_object, tag, timeout, obj, dst, codec)

    def recv_object(
        self,
        src: int | Nobody | None = None,
        *,
        codec: Codec = json,
        tag: Tag | AnyTag = 0,
        timeout: Timeout = None,
    ) -> Started[Message]:
        """Receive an object from `send_object`, and return it as the `data` of a `Message`.

        If the sender used another `codec`, it raises `MismatchError`.
        """
        return self._message(object_pieces.recv_object, _receiving(tag), timeout, src, codec)

    def abandon(self, peer: int | Nobody, tag: Tag) -> None:
        """Give up all messages with this tag between this rank and `peer`, in both directions.

        On both ranks, calls under way raise `AbortedError`, and messages that wait for a receive are dropped.
        Later calls raise too, for the last 4,096 abandoned tags, so do not use the tag again.
        """
        self._executor.check_usable()
        if peer is not NOBODY:
            channel = self._comm.channels[check_rank(peer, "peer", self.size)]
            self._comm.abandoned_tags.abandon(channel, encode_tag(MESSAGE, tag))
