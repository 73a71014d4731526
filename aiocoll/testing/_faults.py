"""Kills and stalls a rank, on any transport, by a gate in front of all its links."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from aiocoll._context import Context
from aiocoll._member import LocalMember
from aiocoll._settings import Size
from aiocoll._settings.units import parse_size

on_kill: dict[LocalMember, Callable[[], None]] = {}
"""Whom to tell when a member is killed, for as long as its code is being run."""


def kill(ctx: Context, after_bytes: Size = 0) -> None:
    """Make the rank of `ctx` die as by SIGKILL: now, or once it has sent `after_bytes` more of payload.

    Its links close with no farewell, so its peers raise `PeerLostError`. Its own calls, on `ctx` and on
    every context derived from the same group, raise `ClosedError`.
    """
    gate = _gate(ctx)
    gate.arm(gate.kill, parse_size(after_bytes, "after_bytes"))


def stall(ctx: Context, after_bytes: Size = 0) -> None:
    """Make the rank of `ctx` fall silent until `resume`: now, or once it has sent `after_bytes` more.

    To its peers it is a stopped process: alive, but it sends and answers nothing. Its own code runs on.
    """
    gate = _gate(ctx)
    gate.arm(gate.stall, parse_size(after_bytes, "after_bytes"))


def resume(ctx: Context) -> None:
    """Let a stalled rank send all that it has held back, and call off a stall that has yet to begin."""
    _gate(ctx).resume()


class Gate:
    """Stands before all that one member writes. The engine counts the bytes down to the next fault."""

    def __init__(self, member: LocalMember) -> None:
        self._member = member
        self._fuses: dict[Callable[[], None], int] = {}
        """The faults to come, and the bytes left until each."""
        self.killed = False
        self.open = asyncio.Event()
        self.open.set()

    def __call__(self) -> None:
        """The shortest fuse has burnt down."""
        with self._adjusting():
            fault = min(self._fuses, key=self._fuses.__getitem__)
            del self._fuses[fault]
            self.killed |= fault == self.kill
            if not self.killed:
                self.open.clear()
        if self.killed:  # not in the middle of the reactor's work
            self._member.endpoint.reactor.loop.call_soon(self.kill)

    def arm(self, fault: Callable[[], None], after_bytes: int) -> None:
        if not after_bytes:
            return fault()
        with self._adjusting():
            self._fuses[fault] = after_bytes
        return None

    def kill(self) -> None:
        """Make the rank of `ctx` die as by SIGKILL: now, or once it has sent `after_bytes` more of payload.

        Its connections close without notice, so its peers raise `PeerLostError`. Its own calls, on `ctx` and
        on every context made from the same group, raise `ClosedError`.
        """
        with self._adjusting():
            self.killed = True
            self.open.set()
        for comm in self._member.endpoint.open_comms():
            comm.why_closed = "this rank was killed by aiocoll.testing.kill"
            self._member.abort(comm, "was killed")
        if tell := on_kill.get(self._member):
            tell()

    def stall(self) -> None:
        with self._adjusting():
            if not self.killed:
                self.open.clear()

    def resume(self) -> None:
        with self._adjusting():
            self._fuses.pop(self.stall, None)
            self.open.set()
        self._member.endpoint.flush()

    @contextlib.contextmanager
    def _adjusting(self) -> Iterator[None]:
        """Nothing is written meanwhile."""
        endpoint = self._member.endpoint
        burnt = min(self._fuses.values(), default=-1) - endpoint.gate(True, -1)
        self._fuses = {fault: left - burnt for fault, left in self._fuses.items()}
        yield
        endpoint.gate(self.killed or not self.open.is_set(), min(self._fuses.values(), default=-1))


def gate_of(ctx: Context) -> Gate | None:
    """None unless a fault has been injected into this rank."""
    gate = ctx._member.endpoint.on_allowance_spent
    return gate if isinstance(gate, Gate) else None


def is_killed(ctx: Context) -> bool:
    gate = gate_of(ctx)
    return gate is not None and gate.killed


def _gate(ctx: Context) -> Gate:
    if not isinstance(ctx, Context):
        raise TypeError(f"ctx={ctx!r:.80} is not a Context; pass the context of the rank, not its number")
    gate = ctx._member.endpoint.on_allowance_spent = gate_of(ctx) or Gate(ctx._member)
    return gate
