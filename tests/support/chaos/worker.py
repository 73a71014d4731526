"""One member in a process of its own. It sends its journal, and each round that it reaches, down a pipe."""

import asyncio
import contextlib
import faulthandler
import gc
import math
import os
import signal
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvloop

import aiocoll
import aiocoll.blocking
from support.chaos.blocking import Blocking
from support.chaos.journal import Partitioned, Violation, WasReset
from support.chaos.player import Player
from support.sabotage import Saboteur

# Asks a rank to print what it is waiting for.
DUMP = signal.SIGUSR2


def _links():
    targets = set()
    for path in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets.add(os.readlink(path))
    return {target for target in targets if target.startswith(("socket:", "/memfd:", "/dev/shm/"))}


class Worker:
    now = staticmethod(time.monotonic)
    compute = staticmethod(time.sleep)

    def __init__(self, program, member, first_round, folder, pipe):
        self.program, self.member, self.first_round = program, member, first_round
        self.folder, self.pipe = folder, pipe
        self.note = pipe.send
        self.player = None
        self.saboteur = Saboteur()

    def begin(self, number, ctx):
        self.pipe.send(number)
        round_, later = self.program.rounds[number], asyncio.get_running_loop().call_later
        for reset in round_.resets:
            if reset.member == self.member:
                later(reset.delay, self.reset, len(reset.peers))
        if round_.partition and self.member in round_.partition.side:
            later(round_.partition.delay, self.stop_hearing)

    def reset(self, count):
        self.note(WasReset(self.now()))
        self.saboteur.reset(count, self.player.rng)

    def stop_hearing(self):
        self.note(Partitioned(self.now()))
        self.saboteur.stop_hearing()

    def run(self):
        os.setpgid(0, 0)
        with open(self.folder / f"{self.member}.log", "w") as log:
            for stream in sys.stdout, sys.stderr:
                os.dup2(log.fileno(), stream.fileno())
        warnings.simplefilter("default")
        signal.signal(DUMP, self.dump)
        faulthandler.register(DUMP, chain=True)
        faulthandler.enable()
        inherited = _links()
        loop_factory = None if self.member in self.program.stock_loop else uvloop.new_event_loop
        with self.saboteur, asyncio.Runner(loop_factory=loop_factory) as runner:
            runner.run(self.play())
        self.player.check_released()
        self.player.released.clear()  # buffers from `empty` keep their file open
        gc.collect()
        if held := _links() - inherited:
            self.note(Violation("descriptor", f"member {self.member} still holds {held}"))

    def dump(self, *_):
        print(self.player.ctx.describe() if self.player else "It has not connected.", flush=True)

    def settings(self):
        """A variable such as AIOCOLL_CHUNK_SIZE wins over what the seed chose."""
        program = self.program
        chosen = {
            "interface": "lo",
            "token": self.folder.name,
            "host": program.hosts[self.member] if program.hosts else None,
            # Only the supervisor judges a hang, lest one pass for a documented error.
            **dict.fromkeys(["timeout", "connect_timeout", "close_timeout"], math.inf),
            **program.settings,
        }
        place = {"join": True} if self.first_round else {"rank": self.member, "size": program.size}
        return {
            key: value for key, value in chosen.items() if not os.getenv(f"AIOCOLL_{key.upper()}")
        } | place

    async def play(self):
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(32))  # none may wait for another
        if self.member in self.program.blocking:
            ctx = Blocking(aiocoll.blocking.connect(self.folder / "store", **self.settings()))
        else:
            ctx = await aiocoll.connect(self.folder / "store", **self.settings())
        self.pipe.send("connected")
        members = await asyncio.to_thread(self.pipe.recv)
        self.player = Player(self, self.program, self.member, ctx, members)
        await self.player.play(self.first_round)
