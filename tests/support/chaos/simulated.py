"""The stage on the simulated network, where a seed fixes everything and a hang is a `DeadlockError`."""

import asyncio
import math
import signal
import traceback

from aiocoll.testing import DeadlockError, Network, kill, resume, stall
from support.chaos.journal import Lost, Partitioned, Violation, WasReset
from support.chaos.player import Player
from support.chaos.verdict import Verdict

# Ranks are late or stopped for under a second, and whatever is wrong must then come out within another.
LONGEST_CALL = 2.0


def play(program):
    stage = _Stage(program)
    try:
        # With no timeout, lest a hang pass for the documented CollectiveTimeoutError.
        stage.network.run(stage.be_rank, program.size, timeout=math.inf, **program.settings)
    except DeadlockError as error:
        stage.journal.append(Violation("hang", str(error)))
    for player in stage.players.values():
        player.check_released()
    return Verdict(program, stage.journal, LONGEST_CALL)


class _Stage:
    def __init__(self, program):
        self.program = program
        self.network = Network(
            seed=program.seed,
            buffering=program.seed % 3 != 2,
            bandwidth="1Tbit/s" if program.seed % 5 == 4 else "10Gbit/s",  # which deepens pipelines
        )
        self.journal, self.players = [], {}
        self.begun, self.killed = set(), set()

    async def be_rank(self, ctx):
        member = ctx.rank
        player = self.players[member] = Player(self, self.program, member, ctx, range(ctx.size))
        await asyncio.sleep(0)
        try:
            await player.play()
        except Exception:
            if member not in self.killed:
                player.violate("crash", traceback.format_exc())

    def now(self):
        return asyncio.get_running_loop().time()

    def note(self, entry):
        if isinstance(entry, Violation) or entry.member not in self.killed:  # a killed rank's code runs on
            self.journal.append(entry)

    def compute(self, seconds):
        """Takes no time on this clock."""

    def begin(self, number, ctx):
        round_ = self.program.rounds[number]
        if round_.sweeps:
            ctx._comm.sweep_due()  # which would otherwise take a thousand tagged calls
        if number in self.begun:
            return
        self.begun.add(number)
        later = asyncio.get_running_loop().call_later
        for delay, victim, signum in round_.signals:
            later(delay, self.strike, victim, signum)
        for delay, member, peers in round_.resets:
            later(delay, self.reset, member, peers)
        if round_.partition:
            delay, side, lasts, deaf_to = round_.partition
            later(delay, self.partition, side, deaf_to)
            if lasts is not None:
                later(delay + lasts, self.network.heal)

    def strike(self, victim, signum):
        if victim in self.killed:
            return
        if signum == signal.SIGKILL:
            self.note(Lost(victim, "killed", self.now()))
            self.killed.add(victim)
        {signal.SIGKILL: kill, signal.SIGSTOP: stall, signal.SIGCONT: resume}[signum](
            self.players[victim].ctx
        )

    def partition(self, side, deaf_to):
        self.journal.append(Partitioned(self.now()))
        self.network.block(deaf_to, side) if deaf_to else self.network.partition(side)

    def reset(self, member, peers):
        self.journal.append(WasReset(self.now()))
        self.network.reset(member, peers)
