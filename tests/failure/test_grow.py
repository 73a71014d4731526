import asyncio
import contextlib
import re

import pytest

import aiocoll
from aiocoll._bootstrap.join import _edit_list
from aiocoll.testing import kill
from aiocoll_transports.net import connector
from support.clock import count_time_in_turns
from support.groups import PATIENCE, assert_usable, between_processes
from support.net import free_port, on_both_loops, until


class Job:
    def __init__(self, server, stack, options):
        self.server, self.stack = server, stack
        self.options = {"token": "test", "timeout": PATIENCE, "connect_timeout": PATIENCE, **options}

    async def connect(self, **options):
        return await self.keep(aiocoll.connect(self.server.url, **{**self.options, **options}))

    async def keep(self, making):
        ctx = await making
        self.stack.push_async_callback(ctx.close)
        return ctx

    def join(self, **options):
        return asyncio.create_task(self.connect(join=True, **options))

    async def grow(self, contexts, *args, **options):
        return await asyncio.gather(*(self.keep(ctx.grow(*args, **options)) for ctx in contexts))

    async def listed(self, ctx, count):
        store = ctx._member.meeting.store
        while len(await _edit_list(store, "aiocoll/default", lambda ids: ids)) != count:
            await asyncio.sleep(0.002)


@contextlib.asynccontextmanager
async def running(size, **options):
    async with aiocoll.serve_store(token="test") as server, contextlib.AsyncExitStack() as stack:
        job = Job(server, stack, options)
        yield job, await asyncio.gather(*(job.connect(rank=rank, size=size) for rank in range(size)))


async def assert_all_usable(contexts):
    assert sorted(ctx.rank for ctx in contexts) == list(range(contexts[0].size))
    await asyncio.gather(*map(assert_usable, contexts))


@between_processes
@on_both_loops
async def test_joiners_are_ranked_after_the_members(transport):
    async with running(2, transport=transport) as (job, members):
        joiners = [job.join(), job.join()]
        grown = await job.grow(members, 2)
        assert [(ctx.rank, ctx.parent_ranks) for ctx in grown] == [(r, (0, 1, None, None)) for r in (0, 1)]
        grown += await asyncio.gather(*joiners)
        await assert_all_usable(grown)
        await assert_all_usable(members)

        last = job.join()  # admitted by a group that has joiners in it, and is led by one
        for ctx in members:
            kill(ctx)
        await assert_all_usable([*await job.grow(grown[2:]), await last])


@on_both_loops
async def test_min_0_takes_whoever_waits_up_to_max():
    async with running(2) as (job, members):
        assert [ctx.size for ctx in await job.grow(members, 0)] == [2, 2]
        joiners = [job.join() for _ in range(3)]
        await job.listed(members[0], 3)
        first = await job.grow(members, 0, 2)
        await until(lambda: sum(joiner.done() for joiner in joiners) == 2)
        first += [joiner.result() for joiner in joiners if joiner.done()]
        (late,) = (joiner for joiner in joiners if not joiner.done())
        await assert_all_usable([*await job.grow(first, 0), await late])


@on_both_loops
async def test_a_joiner_that_gave_up_is_struck_off(monkeypatch):
    monkeypatch.setattr("aiocoll._bootstrap.join.CALL_TIME", 0.01)
    async with running(1) as (job, members):
        joiner = job.join()
        await job.listed(members[0], 1)
        joiner.cancel()
        await asyncio.wait([joiner])
        assert (await job.grow(members, 0))[0].size == 1
        await job.listed(members[0], 0)


@on_both_loops
async def test_the_rank_that_holds_the_door_dies():
    count_time_in_turns()
    async with running(3) as (job, members):
        early = job.join()
        doomed, growing = members[0].grow(2), asyncio.ensure_future(job.grow(members[1:], 2))
        await members[1]._member.meeting.store.get("aiocoll/default/door")
        await asyncio.sleep(0.05)
        kill(members[0])
        with pytest.raises(aiocoll.ClosedError):
            await doomed
        late = job.join()
        grown = await growing
        assert grown[0].parent_ranks == (1, 2, None, None)
        await assert_all_usable([*grown, await early, await late])


@on_both_loops
async def test_too_few_joiners_time_out_and_go_back_to_waiting():
    count_time_in_turns()
    async with running(2) as (job, members):
        joiner = job.join()
        errors = await asyncio.gather(*(ctx.grow(2, timeout=0.2) for ctx in members), return_exceptions=True)
        assert all(
            isinstance(error, aiocoll.CollectiveTimeoutError | aiocoll.AbortedError) for error in errors
        )
        await assert_all_usable([*await job.grow(members), await joiner])


@on_both_loops
async def test_a_dead_store_is_named_and_another_serves(monkeypatch):
    count_time_in_turns()
    async with running(2) as (job, members):
        with monkeypatch.context() as patch:
            patch.setattr("aiocoll._bootstrap.join.STORE_TIMEOUT", 0.05)
            nowhere = f"127.0.0.1:{free_port()}"
            errors = await asyncio.gather(
                *(ctx.grow(store=nowhere) for ctx in members), return_exceptions=True
            )
        assert all(
            isinstance(error, aiocoll.RendezvousError) and "aiocoll store" in str(error) for error in errors
        )

        await job.server.close()
        job.server = await job.stack.enter_async_context(aiocoll.serve_store(token="test"))
        joiner = job.join()
        await assert_all_usable([*await job.grow(members, store=job.server.url), await joiner])


@on_both_loops
async def test_a_joiner_that_is_not_admitted_is_told():
    count_time_in_turns()
    async with running(1) as (job, _):
        with pytest.raises(aiocoll.RendezvousError, match="no group of that name admitted it"):
            await job.join(name="other", connect_timeout=0.05)
        with pytest.raises(aiocoll.RendezvousError, match="wrong token"):
            await job.join(token="guess")


async def test_a_rank_that_is_excluded_while_it_holds_the_door_stops_waiting():
    async with aiocoll.local_group(2, transport="tcp") as (first, second):
        holding, following = first.grow(), second.grow()
        await first._member.meeting.store.get("aiocoll/default/door")
        second.shrink(exclude=[0]).cancel()
        with pytest.raises(aiocoll.PeerLostError, match="rank 0 has been excluded"):
            await asyncio.wait_for(holding, 10)
        following.cancel()


async def test_a_grow_that_nobody_joins_says_so():
    count_time_in_turns()
    async with aiocoll.local_group(1, transport="tcp") as (ctx,):
        with pytest.raises(aiocoll.CollectiveTimeoutError, match=r"too few processes.*connect\(join=True\)"):
            await ctx.grow(timeout=0.05)


async def test_joiners_whose_cards_overflow_a_note_are_admitted_in_turns(monkeypatch):
    long_name = "\N{GLOBE WITH MERIDIANS}" * 255  # Two make a card as long as ten interfaces do.
    monkeypatch.setattr(connector, "this_process", lambda: long_name)
    async with running(2, host=long_name, transport="tcp") as (job, members):
        joiners = [job.join() for _ in range(32)]
        await job.listed(members[0], 32)
        for error in await asyncio.gather(*(ctx.grow(32) for ctx in members), return_exceptions=True):
            assert isinstance(error, aiocoll.RendezvousError)
            assert re.search(r"only 2\d of the min=32 .* grow twice", str(error))
        grown = members
        while grown[0].size < 34:
            grown = await job.grow(grown, 1)
            while len(grown) < grown[0].size:
                done, joiners = await asyncio.wait(joiners, return_when=asyncio.FIRST_COMPLETED)
                grown += [joiner.result() for joiner in done]
        await assert_all_usable(grown)
