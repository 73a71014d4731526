"""The flight recorder: what the ledger holds of recent and pending calls, as text.

It only reads, and copies what it iterates over, so another thread may call it while the loop is stuck.
"""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.matching.ledger import COLLECTIVE, MESSAGE, UPKEEP
from aiocoll_transports.protocol.observe.wording import name_call, name_ranks, name_tag, printable, show
from aiocoll_transports.protocol.wire.channel import Channel

if TYPE_CHECKING:
    from aiocoll_transports.protocol.communicator import Communicator

_RECENT_SHOWN = 8
_PENDING_SHOWN = 32
_HELD_SHOWN = 8


def describe(comm: "Communicator") -> str:
    lines = [f"rank {comm.rank} of {comm.size}{', closed' * comm.closed}"]
    lines += [
        f"  rank {comm.ranks[channel]} {departure.story}"
        for channel, departure in list(comm.departed.items())
    ]
    lines += [f"  {_line(comm, call)}" for call in _recent(comm)[-_RECENT_SHOWN:]]
    pending = comm.unretired_calls()
    lines += [f"  {_line(comm, call)}" for call in pending[:_PENDING_SHOWN]]
    if len(pending) > _PENDING_SHOWN:
        lines.append(f"  and {len(pending) - _PENDING_SHOWN} more under way")
    return "\n".join(lines + [f"  {line}" for line in _held(comm)])


def _held(comm: "Communicator") -> Iterator[str]:
    """What peers have sent that no call here has asked for, the oldest tags first."""
    lengths: dict[tuple[bytes, Channel], list[int]] = {}
    for tag, channel, nbytes in comm.held_messages():
        if not tag.startswith(UPKEEP):
            lengths.setdefault((tag, channel), []).append(nbytes)
    for (tag, channel), each in islice(lengths.items(), _HELD_SHOWN):
        purpose = "" if tag.startswith(MESSAGE) else " for a collective"
        yield f"holds {_amount(each)} from rank {comm.ranks.get(channel)}{purpose}{name_tag(tag)}"
    if rest := [nbytes for each in islice(lengths.values(), _HELD_SHOWN, None) for nbytes in each]:
        yield f"and {_amount(rest)} more"
    if noted := sum(tag.startswith(COLLECTIVE) for tag, _ in list(comm.early_notes)):
        yield f"has heard of {noted:,} collective{'s' * (noted > 1)} that it has not made"
    if abandoned := len(comm.abandoned_tags):
        yield f"remembers {abandoned:,} abandoned tag{'s' * (abandoned > 1)}"


def _amount(lengths: list[int]) -> str:
    return f"{len(lengths):,} message{'s' * (len(lengths) > 1)} of {sum(lengths):,} bytes"


def excerpt(comm: "Communicator", call: Call) -> str:
    """For the error of a call that is about to fail: it, and the two before it with its tag."""
    before = [past for past in comm.past_calls(32) if past.tag == call.tag][-2:]
    return "\n".join([f"On rank {comm.rank}:", *(f"  {_line(comm, each)}" for each in [*before, call])])


def awaited_ranks(comm: "Communicator", call: Call) -> list[int]:
    awaited = call.awaited()
    if None in awaited:
        return [rank for rank in range(comm.size) if rank != comm.rank]
    return [comm.ranks[channel] for channel in awaited if channel in comm.ranks]


def _recent(comm: "Communicator") -> list[Call]:
    return [call for call in comm.past_calls() if not call.tag.startswith(UPKEEP)]


def _line(comm: "Communicator", call: Call) -> str:
    arguments = "" if call.tag.startswith(MESSAGE) else show(call.signature).removeprefix(call.kind)
    return f"{name_call(call)}{arguments and ' '}{arguments}: {_state(comm, call)}"


def _state(comm: "Communicator", call: Call) -> str:
    if call.failure is not None:
        return f"failed: {printable(call.failure.text)}"
    if call.over:
        return "done"
    ranks, watch = awaited_ranks(comm, call), call.watch
    state = f"waits for {name_ranks(ranks)}" if ranks else "under way"
    return f"{state}, after {watch.waited:.1f} s" if watch and watch.waited >= 0.1 else state
