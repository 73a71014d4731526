"""`mpi://` stores: MPI's rank 0 holds the keys, and the others ask it by MPI messages.

MPI belongs to the whole process and offers nothing that a loop could wait on, so one thread per process
makes all our calls, on a communicator of its own. Only on rank 0 does it wake up unasked.
"""

import asyncio
import atexit
import collections
import concurrent.futures
import ctypes
import functools
import queue
import sys
import threading
import time
from typing import Any

from aiocoll._stores import wire
from aiocoll._stores.client import StoreClient
from aiocoll._stores.table import Table
from aiocoll._stores.wire import Status, StoreReply, StoreRequest, Verb
from aiocoll_transports.errors import RendezvousError

_REQUEST, _REPLY = 1, 2  # tags
_SHORTEST_NAP, _LONGEST_NAP = 0.0005, 0.1
_FINALIZED = "MPI has been finalized; connect before that, or give another store="

_Answer = concurrent.futures.Future[bytes]


class MpiStore(StoreClient):
    advice = "every process that mpirun started must call connect, or else give them another store="

    def __str__(self) -> str:
        return "mpi://"

    async def route(self) -> None:
        self.trouble = "some process has not started MPI"
        await self._perform(StoreRequest(Verb.GET, ""))
        self.trouble = None

    async def _perform(self, request: StoreRequest) -> bytes | None:
        with _starting:
            courier = _courier()
        reply = wire.parse_reply(await asyncio.wrap_future(courier.ask(wire.encode(request))))
        return reply.outcome(self)


class _Courier:
    def __init__(self) -> None:
        self._asked: queue.SimpleQueue[tuple[bytes, _Answer] | None] = queue.SimpleQueue()  # None: stop
        self._unanswered: collections.deque[_Answer] = collections.deque()
        self._sending: list[Any] = []
        self._table = Table()
        self._stopping = False
        self._quiet = threading.Event()
        threading.Thread(target=self._run, name="aiocoll-mpi", daemon=True).start()

    def ask(self, message: bytes) -> _Answer:
        answer: _Answer = concurrent.futures.Future()
        self._asked.put((message, answer))
        return answer

    def _run(self) -> None:
        try:
            self._mpi = _start_mpi()
            self._stop_before_finalize()
            try:
                self._serve()
            finally:
                self._quiet.set()
            reason = _FINALIZED
        except Exception as error:
            reason = str(error)
        while True:
            while self._unanswered:
                self._unanswered.pop().set_exception(RendezvousError(f"cannot use store='mpi://': {reason}"))
            self._take(timeout=None)

    def _stop_before_finalize(self) -> None:
        """MPI_Finalize begins by deleting COMM_SELF's attributes; mpi4py's own comes after `atexit`.

        But MPICH has turned its locks off by then, and aborts if this thread was inside a call. So the
        program's `MPI.Finalize` stops the thread first.
        """
        finalize = self._mpi.Finalize

        @functools.wraps(finalize)
        def stop_and_finalize() -> None:
            self._stop()
            finalize()

        self._mpi.Finalize = stop_and_finalize
        key = self._mpi.Comm.Create_keyval(delete_fn=lambda *_: self._stop())
        self._mpi.COMM_SELF.Set_attr(key, self)
        atexit.register(self._stop)

    def _stop(self) -> None:
        self._stopping = True
        self._asked.put(None)
        self._quiet.wait()

    def _serve(self) -> None:
        self._comm, duplicating = self._mpi.COMM_WORLD.Idup()
        while not duplicating.Test():
            if self._stopping:
                return
            time.sleep(_SHORTEST_NAP)
        serving = self._comm.Get_rank() == 0
        active_at = time.monotonic()
        while not self._stopping:
            nap = min(max((time.monotonic() - active_at) / 20, _SHORTEST_NAP), _LONGEST_NAP)
            if message := self._take(nap if serving or self._unanswered or self._sending else None):
                self._send(message, 0, _REQUEST)
                active_at = time.monotonic()
            while not self._stopping and self._receive():
                active_at = time.monotonic()
            self._sending = [send for send in self._sending if not send.Test()]

    def _take(self, timeout: float | None) -> bytes | None:
        """The next request that is still wanted, which from now on counts as unanswered."""
        try:
            asked = self._asked.get(timeout=timeout)
        except queue.Empty:
            return None
        if asked is None or not asked[1].set_running_or_notify_cancel():
            return None
        self._unanswered.append(asked[1])
        return asked[0]

    def _send(self, message: bytes, rank: int, tag: int) -> None:
        self._sending.append(self._comm.Isend(message, rank, tag))

    def _receive(self) -> bool:
        status = self._mpi.Status()
        # A probe that finds nothing moves MPI along, after which a second may find something.
        if not any(self._comm.Iprobe(status=status) for _ in range(2)):
            return False
        message = bytearray(status.Get_count())
        self._comm.Recv(message, status.source, status.tag)
        if status.tag == _REPLY:
            self._unanswered.popleft().set_result(bytes(message))  # MPI keeps messages in order
        else:
            reply = self._table.apply(wire.parse_request(bytes(message))) or StoreReply(Status.NOTHING)
            self._send(wire.encode(reply), status.source, _REPLY)
        return True


_starting = threading.Lock()
_courier = functools.cache(_Courier)


def _start_mpi() -> Any:
    """mpi4py's `MPI`, initialized. That waits for every process of the job."""
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize, mpi4py.rc.finalize = False, True
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # RuntimeError: it found no MPI library
        reason = str(error).partition("\n")[0]
        raise RendezvousError(
            f"under mpirun the ranks meet through mpi4py ({reason}): pip install 'aiocoll[mpi]', "
            "or set AIOCOLL_STORE to another store, such as tcp://host:29400"
        ) from None
    if MPI.Is_finalized():
        raise RendezvousError(_FINALIZED)
    if not MPI.Is_initialized():
        # mpi4py's own call would hold the GIL, and so stop the loop, until the last process has come.
        provided = ctypes.c_int()
        if ctypes.CDLL(MPI.__file__).MPI_Init_thread(None, None, MPI.THREAD_MULTIPLE, ctypes.byref(provided)):
            raise RendezvousError("MPI_Init_thread failed; give another store=")
        for comm in MPI.COMM_SELF, MPI.COMM_WORLD:
            comm.Set_errhandler(MPI.ERRORS_RETURN)  # as mpi4py would have
    if MPI.Query_thread() != MPI.THREAD_MULTIPLE:
        raise RendezvousError(
            "MPI was started without MPI_THREAD_MULTIPLE; leave mpi4py.rc.thread_level at its default, "
            "or give another store="
        )
    return MPI
