"""Frames made by hand, and a rank whose only peer is the test."""

import asyncio
import contextlib
import struct

import numpy as np

from aiocoll import Context
from aiocoll._buffers.descriptions import describe
from aiocoll._connect import local_settings
from aiocoll._member import LocalMember
from aiocoll_transports.inproc.connector import Hub, InprocConnector
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.link import FrameLink

EAGER, OFFER, GRANT, DATA, CANCEL, CREDIT, NOTE, ACK, LOST, WIDTH = range(1, 11)
# As `engine/frames.h` has them.
HEADER, ENVELOPE_PREFIX = struct.Struct("<BBHIIIQQQ"), struct.Struct("<QH")


def frame(
    kind,
    payload=b"",
    tag=b"",
    signature=b"",
    *,
    envelope=None,
    length=None,
    slot=0,
    indirect=False,
    epoch=0,
    credit=0,
    number=0,
    strand=0,
    size=0,
    context=0,
    sequence=0,
):
    """With no tag it has no envelope, and a message then has the one that `slot` was last given."""
    if envelope is None:
        envelope = ENVELOPE_PREFIX.pack(context, len(tag)) + tag + signature if tag else b""
    bit_fields = (len(payload) if length is None else length) | slot << 24 | indirect << 31
    header = HEADER.pack(kind, epoch, len(envelope), bit_fields, credit, number, strand, size, sequence)
    return header + envelope + payload


def note(content):
    return frame(NOTE, notes.encode(content))


def message(data, number, part, *, offered=False):
    """The frames of `ctx.send(data, 1)`, with payloads of `part` bytes."""
    parts = [data[start : start + part] for start in range(0, len(data), part)] or [b""]
    envelope = b"m#0", describe(np.dtype(np.uint8), (len(data),)).encode()
    first = frame(
        OFFER if offered else EAGER,
        b"" if offered else parts.pop(0),
        *envelope,
        number=number,
        size=len(data),
    )
    return [first, *(frame(DATA, payload, number=number) for payload in parts)]


class MuteLink(FrameLink):
    def __init__(self):
        super().__init__("mute", 64)
        self.grants = 0

    def transmit(self, head, payload, loan):
        self.grants += head[0] == GRANT
        return False


@contextlib.asynccontextmanager
async def victim(link, **options):
    """Rank 1 of 2, linked to rank 0 by `link`. Nothing may reach the loop's exception handler."""
    logged = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: logged.append(context))
    settings = local_settings(2, {"pool_size": 4096, **options})
    member = LocalMember(1, InprocConnector(Hub(), 1), {0: "here", 1: "here"}, settings)
    ctx = Context._create(member, 0, [0, 1])
    member.endpoint.attach(0, link)
    try:
        yield ctx
    finally:
        ctx.abort()
        await ctx.close()
    assert not logged
