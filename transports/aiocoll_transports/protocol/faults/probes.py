"""How ranks compare notes on one collective call, when its data does not tell them enough.

A call that has stalled sends a probe to each peer that it waits on. The peer holds it against its own
call, now or when it makes it. That is how a rank hears of a failure that no link announced to it, and
how ranks that wait for each other in different calls find the mismatch.
"""

from typing import TYPE_CHECKING

from aiocoll_transports.errors import CollectiveTimeoutError, TransportError
from aiocoll_transports.protocol import surveys
from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, MESSAGE, UPKEEP
from aiocoll_transports.protocol.observe.wording import name_call
from aiocoll_transports.protocol.wire import notes
from aiocoll_transports.protocol.wire.channel import Channel
from aiocoll_transports.protocol.wire.notes import Abort, CallNote, Ended, Failure, Probe, Refusal, Survey

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator

_SPARE_SURVEYS = 100_000


def address(comm: "Communicator", call: Call) -> tuple[int, bytes, int, int]:
    """The fields with which a `CallNote` about `call` begins."""
    return comm.context, call.tag, comm.epoch, call.sequence


def probe(comm: "Communicator", call: Call, channel: Channel) -> None:
    if call.probed is not None:
        call.probed[channel] = None
    channel.send_note(notes.encode(Probe(*address(comm, call), call.signature)))


def greet(comm: "Communicator", call: Call) -> None:
    """Hold a call that has just been made against what came before it."""
    early_notes = take_early_notes(comm, call.tag, call.sequence)
    if comm.broken is not None and call.tag.startswith((COLLECTIVE, UPKEEP)):
        comm.fail(call, comm.broken)
    for channel, signature in call.held_signatures():
        if signature != call.signature and channel in comm.ranks:
            comm.mismatched(call, channel, signature)
    for channel, note in early_notes:
        _hold_against(comm, call, channel, note)


def take_early_notes(comm: "Communicator", tag: bytes, sequence: int) -> list[tuple[Channel, CallNote]]:
    early_notes = comm.early_notes.pop((tag, sequence), [])
    for channel, _ in early_notes:
        channel.early_notes -= 1
    return early_notes


def on_note(comm: "Communicator", channel: Channel, note: CallNote) -> None:
    sequence = comm.renumber(note.tag, note.epoch, note.sequence)
    if sequence is None:
        return
    if sequence >= comm.next_sequence(note.tag):
        # A probe may be dropped, as data or a later probe tells the same. Nothing repeats a survey.
        if isinstance(note, Survey) and channel.early_notes >= comm.endpoint.max_unmatched + _SPARE_SURVEYS:
            raise TransportError(f"{channel.early_notes} notes for calls not yet made; raise max_unmatched")
        if isinstance(note, Survey) or channel.unmatched < comm.endpoint.max_unmatched:
            channel.early_notes += 1
            comm.early_notes.setdefault((note.tag, sequence), []).append((channel, note))
            if note.tag.startswith(UPKEEP):
                comm.on_sweep_awaited()
    elif call := comm.find_call(note.tag, sequence):
        _hold_against(comm, call, channel, note)
    elif isinstance(note, Probe):
        channel.send_note(notes.encode(Ended(comm.context, note.tag, comm.epoch, sequence)))
    elif isinstance(note, Survey):
        surveys.on_note(comm, channel, note, sequence, None)


def late_offer(comm: "Communicator", channel: Channel, number: int, tag: bytes, sequence: int) -> None:
    """Answer the offer of a message for a call that is over here, or with a tag that was abandoned."""
    if tag.startswith(MESSAGE):
        channel.send_note(notes.encode(Refusal(number, comm.abandoned_tags.failure(channel, tag))))
        return
    call = comm.find_call(tag, sequence)
    if call is not None and call.failure is not None:
        channel.send_note(notes.encode(Refusal(number, call.failure)))
    else:
        signature = call.signature if call else None
        channel.send_note(notes.encode(Ended(comm.context, tag, comm.epoch, sequence, signature)))


def _hold_against(comm: "Communicator", call: Call, channel: Channel, note: CallNote) -> None:
    if channel not in comm.ranks:
        return
    match note:
        case Abort(failure=failure):
            _on_abort(comm, call, channel, failure)
        case Probe() | Survey() if call.failure is not None:
            channel.send_note(notes.encode(Abort(*address(comm, call), call.failure)))
        case Survey():
            surveys.on_note(comm, channel, note, call.sequence, call)
        case Probe() if call.over:
            channel.send_note(notes.encode(Ended(*address(comm, call), call.signature)))
        case Probe(signature=signature) if signature != call.signature:
            comm.mismatched(call, channel, signature)
        case Ended(signature=signature) if not call.over:
            _on_ended(comm, call, channel, signature)


def _on_abort(comm: "Communicator", call: Call, channel: Channel, failure: Failure) -> None:
    error = None
    # A rank that waited too, and would have waited no longer, has timed out rather than been let down.
    if (
        failure.kind == "timeout"
        and comm.rank not in failure.ranks
        and comm.timeout_of(call) <= failure.timeout
    ):
        error = CollectiveTimeoutError(f"{name_call(call)} failed: {failure.text}", failure.ranks)
    comm.fail(call, failure, error, told_by=channel)


def _on_ended(comm: "Communicator", call: Call, channel: Channel, signature: bytes | None) -> None:
    rank = comm.ranks[channel]
    if call.watch is not None:
        call.watch.ended.add(rank)
    if signature not in (None, call.signature):
        comm.mismatched(call, channel, signature)
        return
    if call.probed is not None:
        call.probed.pop(channel, None)
    # All that the peer sent came before its answer, so a wait that remains is in vain.
    if channel in call.awaited(blocked_only=True):
        comm.fail(call, Failure("aborted", f"rank {rank} has ended the call without doing its part", rank))
