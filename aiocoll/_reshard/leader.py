"""The role that keeps the senders in step, forms the waves, and gives receivers up. It moves no data."""

import asyncio
import itertools

from aiocoll._reshard.crew import Crew, wait_for
from aiocoll._reshard.protocol import PEER_ERRORS, SLACK, Begin, End, Hello, Line, Ready, Run, Wave, checked

# A wave waits this many seconds for receivers that have yet to say hello.
_GATHERING = 0.25
# The waves that a receiver may lose to broken connections, beyond one for each receiver that could fail it.
_SPARE_WAVES = 8


class Leader:
    def __init__(self, run: Run, failed_before: list[int]) -> None:
        self._run, self._failed_before = run, set(failed_before)
        self._senders = [run.line_from_leader("sender", rank) for rank in run.layout.senders]
        self._receivers = [run.line_from_leader("receiver", rank) for rank in run.layout.receivers]
        self._waiting: dict[int, tuple[Hello, asyncio.Future[Wave]]] = {}
        self._unsettled = len(self._receivers)
        self._failed: list[int] = []
        self._news_lines: dict[int, list[Line]] = {}
        """For each receiver, those to the members of its last wave."""
        self._unused_news_lines: set[Line] = set()
        self._changed = asyncio.Event()
        for rank in sorted(set(run.layout.receivers).difference(run.layout.senders)):
            run.summon(rank)

    async def lead(self, seconds: float) -> None:
        kept = [0]

        async def hear_ready(line: Line) -> None:
            kept.append((await line.expect(Ready, self._run.patience)).kept)

        async with Crew() as crew:
            for line in self._senders:
                crew.start(hear_ready(line))
            await crew.join()
            await self._tell_senders(begin := Begin(max(kept), seconds))
            for line in self._receivers:
                crew.start(self._attend(line, seconds))
            crew.start(self._launch_waves(begin))
            await crew.join()
        await self._tell_senders(End(sorted(self._failed)))
        for line in *self._senders, *self._unused_news_lines:  # closing the others drops what is unread
            line.finish()

    async def _tell_senders(self, note: Begin | Wave | End) -> None:
        async def tell(line: Line) -> None:
            line.tell(note)
            await line.hear(self._run.patience)

        async with Crew() as crew:
            for line in self._senders:
                crew.start(tell(line))
            await crew.join()

    async def _attend(self, line: Line, seconds: float) -> None:
        try:
            answer = await line.hear(seconds)
            for _ in range(len(self._receivers) + _SPARE_WAVES):
                if answer is None:
                    break
                wave: asyncio.Future[Wave] = asyncio.get_running_loop().create_future()
                self._waiting[line.peer] = checked(answer, Hello), wave
                self._changed.set()
                line.tell(await wave)
                answer = await line.hear(seconds + SLACK)
            is_done = answer is None
        except PEER_ERRORS:
            is_done = False
        if is_done:
            line.finish()
        else:
            line.close()
            self._failed.append(line.peer)
            for news in self._news_lines.get(line.peer, ()):
                if news.peer != line.peer:
                    self._unused_news_lines.discard(news)
                    news.tell_of_loss(line.peer)
        self._unsettled -= 1
        self._changed.set()

    async def _launch_waves(self, begin: Begin) -> None:
        clock, hosts = asyncio.get_running_loop().time, self._run.ctx._planner.hosts
        for number in itertools.count():
            while self._unsettled and not self._waiting:
                self._changed.clear()
                await self._changed.wait()
            if not self._unsettled:
                return
            deadline = clock() + min(_GATHERING, begin.seconds / 4)
            while len(self._waiting) < self._unsettled and clock() < deadline:
                self._changed.clear()
                await wait_for(self._changed, deadline - clock())
            waiting, self._waiting = self._waiting, {}
            # A chain enters each host once, and ends with those most likely to hold it up.
            order = sorted(waiting, key=lambda rank: (rank in self._failed_before, hosts[rank], rank))
            members = [(rank, 0 < waiting[rank][0].held == begin.base) for rank in order]
            wave = Wave(number, begin.seconds, members)
            await self._tell_senders(wave)  # first, for a receiver gives up its version when it hears
            lines = [self._run.news_line(rank, wave, is_upstream=True) for rank in order]
            self._unused_news_lines.update(lines)
            for rank, (_, future) in waiting.items():
                self._news_lines[rank] = lines
                future.set_result(wave)
