"""The flight recorder: what the ledger holds of recent and pending calls, as text.

It only reads, and copies what it iterates over, so another thread may call it while the loop is stuck.
"""

from typing import TYPE_CHECKING

from aiocoll_transports.protocol.matching.call import Call
from aiocoll_transports.protocol.matching.ledger import MESSAGE, UPKEEP
from aiocoll_transports.protocol.observe.wording import name_call, name_ranks, printable, show

if TYPE_CHECKING:
    from aiocoll_transports.protocol.scope import Scope

_RECENT_SHOWN = 8
_PENDING_SHOWN = 32


def describe(scope: "Scope") -> str:
    lines = [f"rank {scope.rank} of {scope.size}{', closed' * scope.closed}"]
    lines += [
        f"  rank {scope.ranks[channel]} {departure.story}"
        for channel, departure in list(scope.departed.items())
    ]
    lines += [f"  {_line(scope, call)}" for call in _recent(scope)[-_RECENT_SHOWN:]]
    pending = scope.unretired_calls()
    lines += [f"  {_line(scope, call)}" for call in pending[:_PENDING_SHOWN]]
    if len(pending) > _PENDING_SHOWN:
        lines.append(f"  and {len(pending) - _PENDING_SHOWN} more under way")
    return "\n".join(lines)


def excerpt(scope: "Scope", call: Call) -> str:
    """For the error of a call that is about to fail: it, and the two before it with its tag."""
    before = [past for past in scope.past_calls()[-32:] if past.tag == call.tag][-2:]
    return "\n".join([f"On rank {scope.rank}:", *(f"  {_line(scope, each)}" for each in [*before, call])])


def awaited_ranks(scope: "Scope", call: Call) -> list[int]:
    awaited = call.awaited()
    if None in awaited:
        return [rank for rank in range(scope.size) if rank != scope.rank]
    return [scope.ranks[channel] for channel in awaited if channel in scope.ranks]


def _recent(scope: "Scope") -> list[Call]:
    return [call for call in scope.past_calls() if not call.tag.startswith(UPKEEP)]


def _line(scope: "Scope", call: Call) -> str:
    arguments = "" if call.tag.startswith(MESSAGE) else show(call.signature).removeprefix(call.kind)
    return f"{name_call(call)}{arguments and ' '}{arguments}: {_state(scope, call)}"


def _state(scope: "Scope", call: Call) -> str:
    if call.failure is not None:
        return f"failed: {printable(call.failure.text)}"
    if call.over:
        return "done"
    ranks, watch = awaited_ranks(scope, call), call.watch
    state = f"waits for {name_ranks(ranks)}" if ranks else "under way"
    return f"{state}, after {watch.waited:.1f} s" if watch and watch.waited >= 0.1 else state
