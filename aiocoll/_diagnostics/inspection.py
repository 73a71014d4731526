"""A rank's side of SIGUSR1 to `aiocoll run`: a thread that says what its contexts and its code are doing.

It is a thread so that it can answer while the event loop is blocked, which is when the answer matters.
"""

import asyncio
import contextlib
import inspect
import os
import socket
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from itertools import takewhile
from types import FrameType

import msgspec

from aiocoll_transports.fork import close_in_children
from aiocoll_transports.protocol.communicator import Communicator
from aiocoll_transports.protocol.endpoint import Endpoint
from aiocoll_transports.protocol.matching.ledger import MESSAGE
from aiocoll_transports.protocol.observe import recorder, wording

VARIABLE = "_AIOCOLL_INSPECTOR"
"""The name of the launcher's abstract Unix socket."""

_MOST_PENDING = 256


class PendingCall(msgspec.Struct):
    name: str
    signature: str
    place: tuple[bytes, int] | None
    """A collective's tag and number."""
    waited: float
    awaited: list[int]


class ContextReport(msgspec.Struct):
    identity: tuple[int, int]
    rank: int
    job_ranks: list[int | None]
    """What the launcher calls each member, where this rank knows that."""
    text: str
    pending: list[PendingCall]
    next_numbers: list[tuple[bytes, int]]


class ProcessReport(msgspec.Struct):
    rank: int
    running: str
    """The main thread's line of the user's code, unless it is idle in an event loop."""
    blocks_loop: bool
    awaiting: list[str]
    """The lines at which the user's tasks are suspended."""
    contexts: list[ContextReport]


_runs: weakref.WeakKeyDictionary[Communicator, int] = weakref.WeakKeyDictionary()
_job_ranks: weakref.WeakKeyDictionary[Endpoint, dict[int, int]] = weakref.WeakKeyDictionary()
_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()
_lock = threading.Lock()
_answering_in = 0


def start(loop: asyncio.AbstractEventLoop) -> None:
    """Answer the launcher from now on, if there is one, and for the tasks of `loop` too."""
    global _answering_in
    if not (address := os.environ.get(VARIABLE)):
        return
    with _lock:
        _loops.add(loop)
        if _answering_in == os.getpid():
            return
        _answering_in = os.getpid()
    sock = close_in_children(socket.socket(socket.AF_UNIX))
    threading.Thread(target=_answer, args=(sock, address), name="aiocoll inspection", daemon=True).start()


def show(run: int, comm: Communicator) -> None:
    """Include a new context in the answers."""
    if VARIABLE not in os.environ:
        return
    with _lock:
        _runs[comm] = run
        if comm.endpoint not in _job_ranks:  # its first context, from which the others derive
            launched_as = os.environ.get("AIOCOLL_RANK"), os.environ.get("AIOCOLL_SIZE")
            channels = comm.channels if launched_as == (str(comm.rank), str(comm.size)) else []
            _job_ranks[comm.endpoint] = {channel.member: rank for rank, channel in enumerate(channels)}
    start(comm.reactor.loop)


def _answer(sock: socket.socket, address: str) -> None:
    with sock, contextlib.suppress(OSError, ValueError):  # the launcher is gone, or is not ours
        sock.connect(f"\0{address}")
        rank = int(os.environ.get("AIOCOLL_RANK", ""))
        while sock.recv(1):
            sock.sendall(msgspec.json.encode(_report(rank)) + b"\n")


def _report(rank: int) -> ProcessReport:
    with _lock:
        runs, loops = list(_runs.items()), list(_loops)
    stack = _main_stack()
    running = _users_line(stack)
    in_coroutine = any(frame.f_code.co_flags & inspect.CO_COROUTINE for frame in stack)
    awaiting = {_users_line(_suspended_stack(task)) for loop in loops for task in asyncio.all_tasks(loop)}
    contexts = [_context(run, comm) for comm, run in runs if not comm.closed]
    return ProcessReport(rank, running, bool(running) and in_coroutine, sorted(awaiting - {""}), contexts)


def _context(run: int, comm: Communicator) -> ContextReport:
    pending = [
        PendingCall(
            wording.name_call(call),
            wording.show(call.signature),
            None if call.tag.startswith(MESSAGE) else (call.tag, call.sequence),
            watch.waited if (watch := call.watch) else 0.0,
            recorder.awaited_ranks(comm, call),
        )
        for call in comm.unretired_calls()[:_MOST_PENDING]
        if not call.over
    ]
    job_ranks = [_job_ranks[comm.endpoint].get(channel.member) for channel in comm.channels]
    numbers = [(tag, number) for tag, number in comm.lanes().items() if not tag.startswith(MESSAGE)]
    text = recorder.describe(comm)
    return ContextReport((run, comm.context), comm.rank, job_ranks, text, pending, numbers)


def _main_stack() -> list[FrameType]:
    """From the innermost frame, out to the event loop if there is one."""
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    frames = (frame for frame, _ in traceback.walk_stack(innermost)) if innermost else ()
    return list(takewhile(lambda f: _module(f) not in ("asyncio.runners", "asyncio.base_events"), frames))


def _suspended_stack(task: asyncio.Task[object]) -> list[FrameType]:
    def outermost_first(awaited: object) -> Iterator[FrameType]:
        while inspect.iscoroutine(awaited) and not awaited.cr_running and (frame := awaited.cr_frame):
            yield frame
            awaited = awaited.cr_await

    return list(outermost_first(task.get_coro()))[::-1]


def _users_line(innermost_first: Iterable[FrameType]) -> str:
    """A line of an installed library stands in only if there is none of the user's own."""
    lines = [
        f"{frame.f_code.co_filename}:{frame.f_lineno}"
        for frame in innermost_first
        if (package := _module(frame).partition(".")[0]) not in sys.stdlib_module_names
        and package not in ("aiocoll", "aiocoll_transports")
    ]
    return wording.printable(min(lines, key=lambda line: "-packages/" in line, default=""))


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
