"""Writes the fuzzer's first inputs to a directory: sound conversations, in the language of `script.c`."""

import itertools
import struct
import sys
from pathlib import Path

from support.frames import ACK, CANCEL, CREDIT, DATA, EAGER, GRANT, LOST, NOTE, OFFER, WIDTH, frame

TAGS = [b"m#0", b"m#1", b"c#0", b"c#1", b"u#0", b"m*"]
SEND, RECEIVE, EXCHANGE, CLAIM = range(4)
REDUCES, IN_PLACE, INDIRECT, LARGE, SCATTERED = 1, 2, 4, 8, 64
PLAIN, STRETCHED, STRIPED, RESUMABLE, OTHER_STRIPE, LATE_STRIPE = range(6)
MiB = 1 << 20
TURN, LEAVE, CANCEL_CALL = b"T", b"L\0", b"C\0"


def feed(port, data):
    return struct.pack("<cBH", b"F", port, len(data)) + data


def zeros(port, nbytes):
    return struct.pack("<cBH", b"Z", port, nbytes // 16)


def call(tag, kind, peer, size, flags=0):
    """Makes call 0, with the signature "a" and one step."""
    return struct.pack("<c4Bc3BHB", b"O", 0, 0, TAGS.index(tag), 1, b"P", 0, kind, peer, size, flags)


def messages(tag):
    """The ways in which 96 bytes can come, or fail to."""
    head = {"tag": tag, "signature": b"a", "size": 96, "number": 1}
    part = frame(DATA, bytes(32), number=1)
    yield frame(EAGER, bytes(96), **head) + frame(EAGER, bytes(96), size=96, sequence=1), b""
    yield frame(EAGER, bytes(32), **head), part * 2
    yield frame(EAGER, bytes(32), **head), frame(CANCEL, number=1)
    yield frame(EAGER, bytes(96), **head, indirect=True), b""
    yield frame(EAGER, bytes(96), **head, epoch=1), frame(NOTE, b"note")
    yield frame(OFFER, **head), part * 3
    yield frame(OFFER, **head), frame(CANCEL, number=1)


def receiving():
    steps = [(TAGS[0], RECEIVE, 0), (TAGS[0], CLAIM, 0), (TAGS[2], EXCHANGE, REDUCES | IN_PLACE)]
    for port, (tag, kind, flags) in itertools.product([PLAIN, STRETCHED], steps):
        post = b"B%c" % port + call(tag, kind, port, 96, flags)
        for first, rest in messages(tag):
            ending = TURN + feed(port, rest) + b"U%c" % port + LEAVE + TURN
            yield post + feed(port, first) + ending
            yield post + feed(port, first[:-8]) + b"V%c" % port + feed(port, first[-8:]) + ending
            yield feed(port, first[:-8]) + b"V%c" % port + feed(port, first[-8:]) + post + ending
            yield feed(port, first[:-8]) + post + feed(port, first[-8:]) + ending
            yield post + feed(port, first[:-8]) + CANCEL_CALL + TURN + post + feed(port, first[-8:]) + ending


def sending():
    for port, flags in itertools.product(
        [PLAIN, STRETCHED, STRIPED, RESUMABLE], [LARGE, LARGE | INDIRECT, LARGE | SCATTERED]
    ):
        grants = feed(port, frame(GRANT, number=1, size=64, strand=1) * 2)
        yield (
            b"B%c" % port
            + call(TAGS[0], SEND, port, 32, flags)
            + grants
            + TURN
            + LEAVE
            + b"U%c" % port
            + TURN
        )
    yield b"S\0" + call(TAGS[0], SEND, PLAIN, 8) + b"U\0" + TURN + feed(PLAIN, frame(CREDIT, credit=8))


def healing():
    redial = b"X%c" % RESUMABLE + TURN + b"N" + feed(RESUMABLE, frame(ACK)) + TURN
    for tag, kind in (TAGS[0], RECEIVE), (TAGS[0], CLAIM), (TAGS[2], EXCHANGE):
        post = b"B%c" % RESUMABLE + call(tag, kind, RESUMABLE, 96)
        whole = frame(EAGER, bytes(96), tag, b"a", size=96, number=1)
        for again, cut in itertools.product([whole, frame(LOST, whole[:-96])], [0, -8]):
            broken = feed(RESUMABLE, whole[:cut]) + redial + feed(RESUMABLE, again) + TURN
            yield post + broken + LEAVE + TURN
            yield broken + post + CANCEL_CALL + TURN + post + LEAVE + TURN
    yield feed(RESUMABLE, frame(NOTE, b"note")) + TURN + redial + feed(RESUMABLE, frame(ACK, sequence=1))


def requests():
    post, abandon = call(b"m*", RECEIVE, PLAIN, 96, SCATTERED), b"A\0\0%c\0" % PLAIN
    for (first, rest), upset in itertools.product(messages(TAGS[0]), [b"", abandon, CANCEL_CALL]):
        yield post + feed(PLAIN, first) + upset + TURN + feed(PLAIN, rest) + LEAVE + TURN
        yield feed(PLAIN, first) + upset + TURN + post + feed(PLAIN, rest) + LEAVE + TURN


def growing():
    yield b"E\0" + TURN + feed(PLAIN, frame(CREDIT, size=4 * MiB)) + call(TAGS[0], SEND, PLAIN, 8) + TURN
    turn = frame(EAGER, b"", TAGS[0], length=32 << 10, size=32 << 10)
    turns = [feed(port, turn) + zeros(port, 32 << 10) for port in (STRIPED, OTHER_STRIPE, LATE_STRIPE)]
    yield b"W" + feed(STRIPED, frame(WIDTH, size=3, sequence=3)) + b"".join(turns) + TURN


def limits():
    yield feed(PLAIN, b"".join(frame(OFFER, b"", TAGS[2], number=n, sequence=n) for n in range(1, 12))) + TURN
    yield feed(PLAIN, b"".join(frame(EAGER, bytes(16), TAGS[0], number=n, size=MiB) for n in range(1, 5)))
    unwanted = frame(EAGER, b"", TAGS[0], context=9, length=MiB - 16, size=MiB - 16)
    yield feed(PLAIN, unwanted) + zeros(PLAIN, MiB - 16) + TURN + TURN
    offer = frame(OFFER, b"", TAGS[0], b"a", size=96, number=1)
    number_reused = offer + frame(CANCEL, number=1) + offer  # while the first one's grant is still queued
    yield call(TAGS[0], RECEIVE, STRETCHED, 96) + feed(STRETCHED, number_reused) + TURN
    for successes in range(4):  # memory runs out while the stretches are being granted
        post = b"B%c" % STRETCHED + call(TAGS[0], RECEIVE, STRETCHED, 96)
        yield post + feed(STRETCHED, offer) + b"M%c" % successes + TURN
    out_of_turn = feed(OTHER_STRIPE, frame(EAGER, bytes(16), size=16) + frame(NOTE, b"note"))
    whole_turn = frame(EAGER, b"", TAGS[0], length=32 << 10, size=32 << 10)
    yield out_of_turn + feed(STRIPED, whole_turn) + zeros(STRIPED, 32 << 10) + TURN
    yield feed(PLAIN, frame(EAGER, b"", b"m" * 260, bytes(4096)))


if __name__ == "__main__":
    for number, seed in enumerate(
        itertools.chain(receiving(), sending(), healing(), requests(), growing(), limits())
    ):
        Path(sys.argv[1], str(number)).write_bytes(seed)
