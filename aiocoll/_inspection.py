"""A rank's side of SIGUSR1 to `aiocoll run`: a thread that says what its contexts are doing.

It is a thread so that it can answer while the event loop is blocked, which is when the answer matters.
"""

import contextlib
import os
import socket
import sys
import threading
import weakref
from types import FrameType

import msgspec

from aiocoll_transports.net.fork import close_in_children
from aiocoll_transports.protocol import recorder
from aiocoll_transports.protocol.ledger import MESSAGE
from aiocoll_transports.protocol.scope import Scope
from aiocoll_transports.protocol.wording import name_call
from aiocoll_transports.protocol.wording import show as show_signature

VARIABLE = "_AIOCOLL_INSPECTOR"
"""The name of the launcher's abstract Unix socket."""

_MOST_PENDING = 256


class Pending(msgspec.Struct):
    name: str
    signature: str
    place: tuple[bytes, int] | None
    """A collective's tag and number."""
    waited: float
    awaited: list[int]


class ContextReport(msgspec.Struct):
    identity: tuple[int, int]
    rank: int
    size: int
    text: str
    pending: list[Pending]
    next_numbers: list[tuple[bytes, int]]


class Report(msgspec.Struct):
    rank: int
    code: str
    """Where the main thread is, if that is not in its event loop's wait."""
    contexts: list[ContextReport]


_runs: weakref.WeakKeyDictionary[Scope, int] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_answering_in = 0


def show(run: int, scope: Scope) -> None:
    global _answering_in
    if not (address := os.environ.get(VARIABLE)):
        return
    with _lock:
        _runs[scope] = run
        if _answering_in == os.getpid():
            return
        _answering_in = os.getpid()
    sock = close_in_children(socket.socket(socket.AF_UNIX))
    threading.Thread(target=_answer, args=(sock, address), name="aiocoll inspection", daemon=True).start()


def _answer(sock: socket.socket, address: str) -> None:
    with sock, contextlib.suppress(OSError, ValueError):  # the launcher is gone, or is not ours
        sock.connect(f"\0{address}")
        rank = int(os.environ.get("AIOCOLL_RANK", ""))
        while sock.recv(1):
            sock.sendall(msgspec.json.encode(Report(rank, _main_code(), _contexts())) + b"\n")


def _contexts() -> list[ContextReport]:
    with _lock:
        runs = list(_runs.items())
    return [_context(run, scope) for scope, run in runs if not scope.closed]


def _context(run: int, scope: Scope) -> ContextReport:
    pending = [
        Pending(
            name_call(call),
            show_signature(call.signature),
            None if call.tag.startswith(MESSAGE) else (call.tag, call.sequence),
            watch.waited if (watch := call.watch) else 0.0,
            recorder.awaited_ranks(scope, call),
        )
        for call in scope.unretired_calls()[:_MOST_PENDING]
        if not call.over
    ]
    numbers = [(tag, lane.next_sequence) for tag, lane in list(scope.lanes.items())]
    return ContextReport(
        (run, scope.context), scope.rank, scope.size, recorder.describe(scope), pending, numbers
    )


def _main_code() -> str:
    """The innermost line of the user's code, unless the thread is idle inside a loop."""
    frame: FrameType | None = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module in ("asyncio.runners", "asyncio.base_events"):
            break
        if not module.startswith("aiocoll") and module.partition(".")[0] not in sys.stdlib_module_names:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}".encode(errors="replace").decode()
        frame = frame.f_back
    return ""
