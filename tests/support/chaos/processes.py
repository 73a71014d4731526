"""The stage on real processes: a supervisor that forks the ranks, signals them and collects their journal.

The supervisor is a process apart from pytest, with no threads, so that a rank costs only a fork.
"""

import asyncio
import contextlib
import heapq
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

from aiocoll.testing import run_ranks
from support.calls import Case, check
from support.chaos.journal import Lost, Regrouped, Violation
from support.chaos.verdict import Verdict
from support.chaos.worker import DUMP, Worker

# After this many seconds in which no rank ends any call, the run has hung.
PATIENCE = 90


@contextlib.contextmanager
def supervisor():
    """Yields `play(program)`, which returns a verdict. Each rank runs inside `with plant():`."""

    def play(program, plant=contextlib.nullcontext, patience=PATIENCE):
        pickle.dump((program, plant, patience), process.stdin)
        process.stdin.flush()
        return Verdict(program, pickle.load(process.stdout))

    path = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(Path(__file__).parents[2])]))
    command, environ = [sys.executable, "-m", __name__], os.environ | {"PYTHONPATH": path}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environ) as process:
        try:
            yield play
        finally:
            process.terminate()


class _Run:
    def __init__(self, program, plant, folder):
        self.program, self.plant, self.folder = program, plant, folder
        self.joiner = program.size
        self.processes, self.pipes = {}, {}
        self.journal, self.signals = [], []
        self.begun, self.connected = set(), set()
        self.killed = {}
        self.admitted_to = None
        self.crashed = False

    def play(self, patience):
        try:
            for member in range(self.program.size):
                self.start(member)
            self.watch(patience)
        finally:
            for process in self.processes.values():
                process.kill()
                process.join()
        self.check_leftovers()
        return self.journal

    def start(self, member, first_round=0):
        def be_rank():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for pipe in self.pipes.values():
                pipe.close()
            with self.plant():
                Worker(self.program, member, first_round, self.folder, theirs).run()

        self.pipes[member], theirs = multiprocessing.Pipe()
        self.processes[member] = multiprocessing.get_context("fork").Process(target=be_rank)
        with theirs:
            self.processes[member].start()

    @property
    def stranded(self):
        """A joiner may wait for good if the rank that was admitting it has died."""
        return {self.joiner} - self.connected if self.killed else set()

    def watch(self, patience):
        deadline = time.monotonic() + PATIENCE
        while self.pipes.keys() - self.stranded and not self.crashed:
            while self.signals and self.signals[0][0] <= time.monotonic():
                self.strike(*heapq.heappop(self.signals)[1:])
            wake = self.signals[0][0] if self.signals else deadline
            if wait(self.pipes.values(), max(0, wake - time.monotonic())):
                self.listen()
                deadline = time.monotonic() + (patience if self.begun else PATIENCE)
            elif wake == deadline:
                self.report_hang()
                break
        if self.stranded:
            self.journal.append(Lost(self.joiner, "stranded", min(self.killed.values())))

    def listen(self):
        for member, pipe in list(self.pipes.items()):
            try:
                while pipe.poll():
                    self.hear(member, pipe.recv())
            except (EOFError, OSError):
                self.pipes.pop(member).close()
                self.check_exit(member)

    def hear(self, member, message):
        if message == "connected":
            self.connected.add(member)
            # All start together, for a death would fail the `connect` of a slower rank.
            if member != self.joiner and len(self.connected) == self.program.size:
                for founder in range(self.program.size):
                    self.tell_members(founder, range(self.program.size))
        elif isinstance(message, int):
            self.begin(message)
        else:
            self.journal.append(message)
            if isinstance(message, Regrouped) and self.joiner in message.answer and not self.admitted_to:
                self.admitted_to = message.answer
                self.tell_members(self.joiner, message.answer)

    def tell_members(self, member, members):
        with contextlib.suppress(KeyError, OSError):  # it has crashed, which is reported apart
            self.pipes[member].send(members)

    def begin(self, number):
        """The first rank to reach a round sets off its disasters."""
        if number not in self.begun:
            self.begun.add(number)
            round_, now = self.program.rounds[number], time.monotonic()
            if round_.ending == "grow":
                self.start(self.joiner, number + 1)
            for delay, victim, signum in round_.signals:
                heapq.heappush(self.signals, (now + delay, victim, signum))

    def strike(self, victim, signum):
        if (process := self.processes[victim]).is_alive():
            if signum == signal.SIGKILL:
                self.killed[victim] = time.monotonic()
                self.journal.append(Lost(victim, "killed", self.killed[victim]))
            os.kill(process.pid, signum)

    def output(self, member):
        log = self.folder / f"{member}.log"
        return log.read_text(errors="replace") if log.exists() else ""

    def check_exit(self, member):
        self.processes[member].join(PATIENCE)
        status, output = self.processes[member].exitcode, self.output(member)
        if output or status not in (0, -signal.SIGKILL if member in self.killed else 0):
            self.journal.append(Violation("crash", f"member {member} ended with {status}\n{output}"))
            self.crashed = True

    def report_hang(self):
        for member in self.pipes:
            self.strike(member, DUMP)
        time.sleep(0.5)
        outputs = "".join(f"\n--- member {member}\n{self.output(member)}" for member in self.processes)
        self.journal.append(Violation("hang", f"members {sorted(self.pipes)} stand still{outputs}"))

    def check_leftovers(self):
        for member, process in self.processes.items():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # each rank leads a process group
                self.journal.append(Violation("leftover", f"member {member} left a process behind"))


def _warm_up():
    """Load here, once, what each rank would load on first use."""
    case = Case("allreduce", op="avg")
    asyncio.run(run_ranks(lambda ctx: check(ctx, case), 2, transport="shm", interface="lo"))


def _serve():
    _warm_up()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.suppress(EOFError):
        while True:
            program, plant, patience = pickle.load(sys.stdin.buffer)
            with tempfile.TemporaryDirectory(prefix="chaos-") as folder:
                journal = _Run(program, plant, Path(folder)).play(patience)
            pickle.dump(journal, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
