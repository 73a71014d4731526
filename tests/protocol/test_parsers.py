"""Whatever bytes a peer sends, and however they are cut, they give the right result or end the link."""

import asyncio
import contextlib
import itertools
import mmap
import os
import socket
import tracemalloc

import msgspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from aiocoll import AiocollError, PeerLostError, TransportError
from aiocoll._buffers.descriptions import describe
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.shm.link import ShmLink
from aiocoll_transports.shm.segment import PeerSegment, Rings, Segment
from support.frames import (
    CANCEL,
    CREDIT,
    DATA,
    EAGER,
    GRANT,
    NOTE,
    OFFER,
    WIDTH,
    MuteLink,
    frame,
    message,
    note,
    victim,
)
from support.links import MAX_EAGER, WINDOW, MiB, channel_of, pattern, turns

fuzz = settings(derandomize=True, database=None, deadline=None, max_examples=100)

FAILURE = notes.Failure("aborted", "why", 0, (0,))
NOTES = [
    notes.Hello(),
    notes.Ping(),
    notes.Pong(),
    notes.Refusal(1, FAILURE),
    notes.Probe(0, b"c#0", 0, 0, b"barrier()"),
    notes.Question(0, b"c#0", 0, 0, 7, (1, 0)),
    notes.Reply(0, 7, (0, 1), "present"),
    notes.Ended(0, b"c#0", 0, 0, b"barrier()"),
    notes.Abort(0, b"c#0", 0, 0, FAILURE),
    notes.Death(7, "is lost", 0),
    notes.InFlight(1 << 23, True),
    notes.Leave(0, "has left", FAILURE),
    notes.Bye(),
]
VALID = [
    *message(b"a" * 40, 1, 16),
    *message(b"b" * 40, 2, 32, offered=True),
    frame(GRANT, number=1),
    frame(EAGER, b"c" * 16, b"c#1", b"other()", number=3, size=32),
    frame(CANCEL, number=3),
    frame(CREDIT),
    *map(note, NOTES),
]


def mutated(original):
    def apply(changes):
        data = bytearray(original)
        for place, byte in changes:
            data[place] = byte
        return bytes(data)

    return st.lists(st.tuples(st.integers(0, len(original) - 1), st.integers(0, 255)), max_size=3).map(apply)


def numbers(bits):
    return st.sampled_from([0, 0, 0, 1, 2, 16, 40, MiB, MiB + 1, 2 ** (bits - 1), 2**bits - 1])


envelopes = st.sampled_from([b"m#0", b"c#0", b"c#1", b"m", b"c", b"u#x", b"a$\xff"]), st.binary(max_size=4)
fields = {
    "number": st.integers(0, 2),
    "slot": st.integers(0, 1),
    "indirect": st.sampled_from([False, False, True]),
    "size": numbers(64),
    "context": numbers(64),
    "sequence": numbers(64),
}
payloads = st.sampled_from([b"", bytes(1), bytes(16), bytes(40)])
plausible_frames = st.one_of(
    st.sampled_from(VALID),
    st.builds(frame, st.just(EAGER), payloads, *envelopes, epoch=st.sampled_from([0, 0, 1, 255]), **fields),
    st.builds(frame, st.just(OFFER), st.just(b""), *envelopes, **fields),
    st.builds(frame, st.just(EAGER), payloads, **fields),
    st.builds(frame, st.just(DATA), payloads, number=fields["number"]),
    st.builds(frame, st.sampled_from([GRANT, CANCEL]), number=fields["number"], credit=numbers(32)),
    st.builds(frame, st.just(NOTE), st.sampled_from(NOTES).map(notes.encode).flatmap(mutated)),
)
hostile_frames = st.one_of(
    st.lists(st.binary(max_size=120), max_size=3),
    st.lists(plausible_frames, max_size=10),
    st.integers(0, len(VALID) - 1).flatmap(
        lambda at: mutated(VALID[at]).map(lambda changed: [*VALID[:at], changed, *VALID[at + 1 :]])
    ),
)
cuts = st.just([1]) | st.lists(st.integers(1, 300), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


def feed(link, frames, lengths):
    """As a stream cut into pieces of these lengths in turn, or with none as whole frames."""
    if lengths is None:
        for whole in frames:
            link.deliver(whole)
        return
    stream, start = b"".join(frames), 0
    for length in itertools.cycle(lengths):
        if start >= len(stream):
            return
        link.feed(stream[start : start + length])
        start += length


@contextlib.asynccontextmanager
async def busy_victim(link):
    """Once the link has ended, each of its calls must have too, with no harm to its buffer's neighbours."""
    async with victim(link) as ctx:
        memory = np.zeros((3, 42), np.uint8)
        calls = [
            ctx.recv(memory[0, 1:-1], 0),
            ctx.recv(memory[1, 1:-1]),
            ctx.allreduce(memory[2, 1:-1]),
            ctx.send(np.empty(MAX_EAGER + 1, np.uint8), 0),
        ]
        yield ctx
        await turns(2)
        link.end("the test is over")
        async with asyncio.timeout(10):
            for call in calls:
                with contextlib.suppress(AiocollError):
                    await call
        assert not memory[:, [0, -1]].any()
        assert channel_of(ctx).expected == 0


@fuzz
@given(
    shapes=st.lists(
        st.tuples(st.integers(0, 700), st.sampled_from([16, 48, 1024]), st.booleans()), max_size=4
    ),
    lengths=st.none() | cuts,
    posted=st.booleans(),
)
def test_a_valid_stream_may_be_cut_anywhere(run, shapes, lengths, posted):
    async def main():
        sent = [pattern(nbytes, seed).tobytes() for seed, (nbytes, _, _) in enumerate(shapes)]
        messages = [
            message(data, number, part, offered=offered and posted)
            for number, (data, (_, part, offered)) in enumerate(zip(sent, shapes, strict=True), 1)
        ]
        firsts, *in_turn = itertools.zip_longest(*messages, [note(notes.Ping())] * 2)
        async with asyncio.timeout(10), victim(link := MuteLink()) as ctx:
            calls = [ctx.recv(src=0) for _ in sent if posted]
            feed(link, firsts, lengths)
            while link.grants < sum(first[0] == OFFER for first in firsts):
                await turns(1)
            feed(link, list(filter(None, itertools.chain(*in_turn))), lengths)
            calls += [ctx.recv(src=0) for _ in sent if not posted]
            assert [(await call).data.tobytes() for call in calls] == sent
            assert not link.closed

    run(main())


@settings(fuzz, max_examples=300)
@given(frames=hostile_frames, lengths=st.none() | cuts)
def test_hostile_frames_do_no_harm(run, frames, lengths):
    async def main():
        async with busy_victim(link := MuteLink()):
            tracemalloc.start()
            try:
                feed(link, frames, lengths)
                assert tracemalloc.get_traced_memory()[1] < WINDOW + 2 * MiB
            finally:
                tracemalloc.stop()

    run(main())


FULL_WINDOW = [frame(EAGER, bytes(16), b"m#1", number=n, size=MAX_EAGER) for n in range(1, 5)]
OFFENCES = {
    "unknown kind": [frame(WIDTH + 1)],
    "not for this kind of link": [frame(WIDTH)],
    "a window that is too large": [frame(CREDIT, size=61 << 20)],
    "a tag or signature that is too long": [frame(EAGER, b"", b"m" * 261)],
    "signature that is too long": [frame(EAGER, b"", b"m#0", bytes(4097))],
    "an envelope that is too long": [frame(EAGER, b"", b"m" * 260, bytes(4097))],
    "an envelope that is too short": [frame(EAGER, envelope=bytes(9))],
    "an envelope with no tag": [frame(EAGER, envelope=bytes(20))],
    "an envelope where none belongs": [frame(CREDIT, b"", b"m#0")],
    "a slot that there is not": [frame(EAGER, b"", b"m#0", slot=32)],
    "slot holds no envelope": [frame(EAGER, b"", b"m#1", slot=1), frame(EAGER, slot=2)],
    "a frame that is too long": [frame(DATA, length=2**24 - 1)],
    "a payload where none belongs": [frame(GRANT, b"x")],
    "more credit": [frame(CREDIT, credit=1)],
    "neither announced nor granted": [
        frame(OFFER, b"", b"m#1", number=1, size=1),
        frame(DATA, b"x", number=1),
    ],
    "no credit for": FULL_WINDOW,
    "does not fit its message": [frame(EAGER, b"xx", b"m#0", size=1)],
    "two messages under one number": [frame(OFFER, b"", b"m#1", number=1)] * 2,
    "a note that makes no sense": [frame(NOTE)],
}


@pytest.mark.parametrize("lengths", [None, [7]], ids=["frames", "stream"])
@pytest.mark.parametrize("complaint", OFFENCES)
async def test_an_offence_ends_the_link_and_is_named(complaint, lengths):
    async with victim(link := MuteLink()) as ctx:
        feed(link, OFFENCES[complaint], lengths)
        assert link.closed
        with pytest.raises(PeerLostError, match=f"broke the protocol by sending .*{complaint}"):
            await ctx.recv(src=0)


async def test_a_slot_keeps_its_envelope_until_it_is_given_another():
    def sent(byte, slot, tag=b""):
        return frame(
            EAGER, bytes([byte]), tag, describe(np.dtype(np.uint8), (1,)).encode(), slot=slot, size=1
        )

    async with asyncio.timeout(10), victim(link := MuteLink()) as ctx:
        frames = [
            sent(1, 0, b"m#1"),
            sent(2, 31, b"m#2"),
            sent(3, 0),
            sent(4, 0, b"m#2"),
            sent(5, 0),
            sent(6, 31),
        ]
        feed(link, frames, None)
        for tag, expected in {1: [1, 3], 2: [2, 4, 5, 6]}.items():
            assert [(await ctx.recv(src=0, tag=tag)).data[0] for _ in expected] == expected


def test_a_link_that_has_not_started_delivers_nothing():
    for lengths in None, [48]:
        with pytest.raises(RuntimeError, match="start"):
            feed(MuteLink(), [frame(CREDIT)], lengths)


@settings(fuzz, max_examples=300)
@given(st.binary(max_size=60) | st.sampled_from(NOTES).map(notes.encode).flatmap(mutated))
def test_a_note_is_understood_or_refused(data):
    try:
        decoded = notes.decode(data)
    except TransportError:
        return
    assert isinstance(decoded, notes.Note)
    assert notes.encode(notes.decode(notes.encode(decoded))) == notes.encode(decoded)


@pytest.mark.parametrize(
    "data",
    [b"\xdd\xff\xff\xff\xff", b"\x92\xa5Hello" + b"\x91" * 60_000, msgspec.msgpack.encode(["Death", -1, ""])],
    ids=["huge", "deep", "negative"],
)
def test_a_note_cannot_claim_what_it_does_not_hold(data):
    with pytest.raises(TransportError):
        notes.decode(data)


RECORDS_START = 4096


def record(whole):
    footprint = (8 + len(whole) + 63) // 64 * 64
    return (footprint.to_bytes(8, "little") + whole).ljust(footprint, b"\0")


@fuzz
@given(
    records=hostile_frames.map(lambda frames: b"".join(map(record, frames)) + bytes(8)).flatmap(mutated),
    first_word=st.none() | st.sampled_from([1, 8, 64, MiB, MiB + 64, 2**63, 2**64 - 64]),
    controls=st.binary(max_size=300),
)
@example(records=record(frame(CREDIT)), first_word=MiB, controls=b"")  # one record that follows itself
def test_a_scribbled_ring_does_no_harm(run, records, first_word, controls):
    if first_word is not None:
        records = first_word.to_bytes(8, "little") + records[8:]
    run(read_scribbles(records, controls))


@fuzz
@given(
    where=st.integers(0, 15),
    detail=st.sampled_from([0, 63, 127, 2**32, 2**60 - 1]) | st.integers(0, 2**60 - 1),
    length=st.sampled_from([512, 65536, 65552, 256 * 1024 + 16, MiB]),
    kind=st.sampled_from([EAGER, NOTE]),
    controls=st.binary(max_size=400),
)
def test_a_scribbled_locator_does_no_harm(run, where, detail, length, kind, controls):
    head = (
        frame(NOTE, length=length)
        if kind == NOTE
        else frame(EAGER, b"", b"m#0", b"x", length=length, size=length)
    )
    locator = (where << 60 | detail).to_bytes(8, "little")
    records = record(head.ljust((len(head) + 16 + 63) // 64 * 64 - 16, b"\0") + locator)
    run(read_scribbles(records + bytes(8), controls))


async def read_scribbles(records, controls):
    """The peer leaves these in its ring and hangs up. The link must end, and the process live."""
    near, far = socket.socketpair()
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, fd := Rings.create_file())
        theirs = stack.enter_context(mmap.mmap(fd, 0))
        segment = stack.enter_context(contextlib.closing(Segment(1, single_copy=True)))
        peer = PeerSegment.open(0, os.getpid(), segment.descriptors)
        async with busy_victim(link := ShmLink(near, Rings.open(fd, created_here=True), segment.cells, peer)):
            for ring in 0, len(theirs) // 2:
                theirs[ring : ring + len(controls)] = controls
            theirs[RECORDS_START : RECORDS_START + len(records)] = records
            far.close()
            async with asyncio.timeout(10):
                while not link.closed:
                    await turns(1)
