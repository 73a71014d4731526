"""The tags whose messages two ranks have ended: see `Context.abandon`.

A rank tells its peer, which does the same and answers. Messages may come until that answer does, so a tag is
never forgotten before it. Afterwards the last few thousand are kept, for calls that come late.
"""

from collections import OrderedDict
from typing import TYPE_CHECKING, TypeAlias

from aiocoll_transports.errors import TransportError
from aiocoll_transports.protocol.matching.ledger import MESSAGE, OWN_MESSAGE
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel
from aiocoll_transports.protocol.wire.notes import Abandon, Failure

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator

TAGS_KEPT = 4096

_Key: TypeAlias = tuple[Channel, bytes]


class AbandonedTags:
    def __init__(self, comm: "Communicator") -> None:
        self._comm = comm
        self._unanswered: dict[_Key, Failure] = {}
        # The library's own are kept apart, so that a program's many requests do not displace them.
        self._users: OrderedDict[_Key, Failure] = OrderedDict()
        self._own: OrderedDict[_Key, Failure] = OrderedDict()

    def __len__(self) -> int:
        return len(self._unanswered) + len(self._users) + len(self._own)

    def failure(self, channel: Channel, tag: bytes) -> Failure:
        known = self._unanswered.get((channel, tag)) or self._settled(tag).get((channel, tag))
        return known or Failure("aborted", "its tag was abandoned", self._comm.rank)

    def abandon(self, channel: Channel, tag: bytes) -> None:
        comm, key = self._comm, (channel, tag)
        if key in self._unanswered or key in self._settled(tag):
            return
        text = f"rank {comm.rank} abandoned this tag's messages with rank {comm.ranks[channel]}"
        failure = self._unanswered[key] = Failure("aborted", f"{text}; use a new tag", comm.rank)
        comm.mark_abandoned(channel, tag, True)
        comm.reactor.catch_up()
        if channel in comm.departed or channel.member == comm.endpoint.member:
            self._settle(key)
        else:
            comm.endpoint.require(channel)
            channel.send_note(notes.encode(Abandon(comm.context, tag, failure)))
            channel.flush()

    def on_note(self, channel: Channel, note: Abandon) -> None:
        comm, key = self._comm, (channel, note.tag)
        if not note.tag.startswith(MESSAGE):
            raise TransportError("the end of a tag that is not one of messages")
        if note.failure is not None:
            if key not in self._unanswered:
                self._remember(key, note.failure)
                comm.mark_abandoned(channel, note.tag, True)
            # Behind the troubles that fail this rank's sends, so that none of their frames follows.
            comm.reactor.loop.call_soon(self._answer, channel, note.tag)
        elif key in self._unanswered:
            self._settle(key)

    def on_departure(self, channel: Channel) -> None:
        for key in [key for key in self._unanswered if key[0] is channel]:
            self._settle(key)

    def _answer(self, channel: Channel, tag: bytes) -> None:
        if not self._comm.closed:
            self._comm.reactor.catch_up()
            channel.send_note(notes.encode(Abandon(self._comm.context, tag)))

    def _settle(self, key: _Key) -> None:
        if failure := self._unanswered.pop(key, None):
            self._remember(key, failure)

    def _settled(self, tag: bytes) -> OrderedDict[_Key, Failure]:
        return self._own if tag.startswith(OWN_MESSAGE) else self._users

    def _remember(self, key: _Key, failure: Failure) -> None:
        (settled := self._settled(key[1])).setdefault(key, failure)
        if len(settled) > TAGS_KEPT:
            self._comm.mark_abandoned(*settled.popitem(last=False)[0], False)
