"""Finalizers may run on any thread, between any two statements. None hangs, and no close is lost."""

import asyncio
import concurrent.futures
import contextlib
import gc
import itertools
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import aiocoll
import aiocoll.blocking
from aiocoll.blocking import _pending, _portal
from support.blocking import group, loop_threads, on_each
from support.net import free_port

# One in so many of the points at which a finalizer may run is tried.
STRIDE = int(os.environ.get("FINALIZER_STRIDE", "23"))


class Garbage:
    """Calls `action` when the collector finds it."""

    def __init__(self, action):
        self.action, self.cycle = action, self

    def __del__(self):
        self.action()


def finalize(action):
    """What `action` returns or raises, when the collector calls it on this thread."""
    outcome = concurrent.futures.Future()

    def attempt():
        try:
            outcome.set_result(action())
        except Exception as error:
            outcome.set_result(error)

    Garbage(attempt)
    gc.collect(0)
    return outcome.result(0)


def on_loop_of(ctx, action):
    outcome = concurrent.futures.Future()
    ctx._portal.loop.call_soon_threadsafe(lambda: outcome.set_result(finalize(action)))
    return outcome.result(20)


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.fixture(autouse=True)
def collect_on_demand_only():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def impatient(monkeypatch):
    for module in _portal, _pending:
        monkeypatch.setattr(module, "PATIENCE", 0.05)


def leave_by_generator(ctx):
    def hold():
        with ctx:
            yield

    next(generator := hold())
    return generator.close


ENDINGS = {"close": lambda ctx: ctx.close, "abort": lambda ctx: ctx.abort, "exit": leave_by_generator}


class Tripwire:
    """Notes the lines of the blocking layer and of futures that threads reach, and fires at one of them."""

    FILES = os.path.dirname(aiocoll.blocking.__file__), os.path.dirname(concurrent.futures.__file__)

    def __init__(self):
        self.points, self.armed, self.watching = set(), {}, False

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(self.FILES):
            return None
        if event == "line" and self.watching:
            point = frame.f_code.co_filename, frame.f_lineno, threading.current_thread().name == "aiocoll"
            self.points.add(point)
            if action := self.armed.pop(point, None):
                action()
        return self


@pytest.fixture
def tripwire():
    tracers, wire = (sys.gettrace(), threading.gettrace()), Tripwire()
    sys.settrace(wire)
    threading.settrace(wire)
    yield wire
    sys.settrace(tracers[0])
    threading.settrace(tracers[1])


def exercise(ranks):
    """Calls of each sort, which are right unless a rank has left."""
    with contextlib.suppress(aiocoll.AiocollError):
        for count in 1, 300_000:
            future = ranks[0].allreduce(np.full(count, 1), wait=False)
            future.add_done_callback(bool)
            future.done()
            assert (ranks[1].allreduce(np.full(count, 2)) == 3).all()
            assert (future.result() == 3).all()
        ranks[1].recv(tag="cancelled", wait=False).cancel()


@pytest.mark.slow
@pytest.mark.timeout(60 * 23 // STRIDE + 60)
@pytest.mark.parametrize(("offset", "ending"), list(enumerate(ENDINGS)))
def test_a_blocking_context_ends_wherever_its_finalizer_runs(tripwire, impatient, offset, ending):
    def trial(point):
        with group(2, timeout=20) as ranks:
            ctx, outcomes = ranks[0], []
            end, never = ENDINGS[ending](ctx), ctx.recv(tag="never", wait=False)

            def finalizer():
                with contextlib.suppress(RuntimeError):
                    assert ctx.sendrecv(np.array(7), 0, src=0, tag="self").data == 7
                never.cancel()
                end()

            tripwire.armed[point], tripwire.watching = lambda: outcomes.append(finalize(finalizer)), True
            exercise(ranks)
            tripwire.watching = False
            if tripwire.armed.pop(point, None):
                end()
                return False
            wait_until(lambda: outcomes and not ctx._portal._thread.is_alive())
            assert outcomes == [None], point
            assert never.done()
            with pytest.raises(aiocoll.PeerLostError, match=r"closed|aborted|left"):
                ranks[1].recv(src=0)
            return True

    trial(None)
    fired = [trial(point) for point in sorted(tripwire.points)[offset % STRIDE :: STRIDE]]
    assert any(fired)


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("thread", [0, 1], ids=["own loop", "another loop"])
def test_a_finalizer_on_a_loops_thread_ends_a_context(ending, thread):
    with group(2, timeout=20) as ranks:
        assert on_loop_of(ranks[thread], ENDINGS[ending](ranks[0])) is None
        with pytest.raises(aiocoll.PeerLostError, match=r"closed|aborted|left"):
            ranks[1].barrier()
        wait_until(lambda: len(loop_threads()) == 1)


def test_a_close_that_was_put_off_still_delivers():
    with group(2, timeout=20) as ranks:
        ranks[0].send(np.ones(2_000_000), 1, wait=False)
        on_loop_of(ranks[0], ranks[0].close)
        assert ranks[1].recv().data.sum() == 2_000_000


def test_a_finalizer_that_holds_up_nothing_is_served_on_the_spot(monkeypatch):
    monkeypatch.setattr(_portal, "PATIENCE", 20)
    with group(2, timeout=20) as ranks:
        total = concurrent.futures.Future()
        first = ranks[0].barrier(wait=False)
        first.add_done_callback(lambda _: total.set_result(finalize(lambda: ranks[0].allreduce(np.array(1)))))
        ranks[1].barrier()
        assert ranks[1].allreduce(np.array(2)) == total.result(20) == 3
        finalize(ranks[0].close)
        assert len(loop_threads()) == 1


def test_a_finalizer_that_holds_a_lock_which_the_loop_needs_gives_up(impatient):
    with group(2, timeout=20) as ranks:
        message = ranks[0].recv(wait=False)
        with message._condition:  # as in `message.done()`
            ranks[1].send(np.ones(1), 0)
            wait_until(lambda: message._finish is None)
            assert "held up" in str(finalize(ranks[0].stats))
            assert finalize(ranks[0].close) is None
        assert message.result().data == 1
        wait_until(lambda: len(loop_threads()) == 1)


def test_two_loops_that_call_each_other_give_up(impatient):
    def call_other(rank):
        def op(a, b, out):
            both.wait()
            try:
                contexts[1 - rank].barrier()
            except RuntimeError as error:
                errors.append(str(error))

        contexts[rank].allreduce(aiocoll.Replicas([np.ones(1), np.ones(1)]), op)

    both, errors = threading.Barrier(2), []
    with aiocoll.blocking.connect() as first, aiocoll.blocking.connect() as second:
        contexts = first, second
        on_each(call_other, [0, 1])
    assert "held up" in errors[0]


def test_a_finalizer_on_the_loops_thread_cancels_a_future():
    with aiocoll.blocking.connect() as ctx:
        future = ctx.recv(wait=False)
        assert on_loop_of(ctx, future.cancel) is False
        with pytest.raises(concurrent.futures.CancelledError):
            future.result(20)


@pytest.mark.parametrize("tag", [0, "other"])
def test_a_call_that_is_refused_to_a_finalizer_takes_its_place(tag):
    with group(2, timeout=20) as ranks:
        first, second = (ranks[1].allreduce(np.array(n), tag=tag, wait=False) for n in (10, 20))
        error = on_loop_of(ranks[0], lambda: ranks[0].allreduce(np.array(1), tag=tag))
        assert isinstance(error, RuntimeError)
        assert ranks[0].allreduce(np.array(2), tag=tag) == second.result() == 22
        with pytest.raises(aiocoll.AbortedError, match="finalizer"):
            first.result()


def test_finalizers_may_run_as_the_interpreter_exits():
    program = """
import atexit, sys
def connect_too_late_to_be_closed():
    owner.contexts.append(late := aiocoll.blocking.connect())
    owner.future = late.recv(wait=False)
atexit.register(connect_too_late_to_be_closed)
import aiocoll.blocking
class Owner:
    def __del__(self, connect=aiocoll.blocking.connect):
        for call in connect, self.future.result, *(ctx.barrier for ctx in self.contexts):
            try:
                call()
            except (RuntimeError, aiocoll.ClosedError):
                print("refused")
        self.future.cancel()
        for ctx in self.contexts:
            ctx.close()
            ctx.abort()
        print("done")
owner = Owner()
owner.contexts = [aiocoll.blocking.connect()]
"""
    done = subprocess.run([sys.executable, "-W", "ignore", "-c", program], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["refused"] * 4 + ["done"], "")


@pytest.mark.slow
def test_a_close_that_was_put_off_outlasts_the_exit():
    program = """
import sys, threading, numpy as np, aiocoll.blocking
ctx, closed = aiocoll.blocking.connect(sys.argv[1], rank=0, size=2), threading.Event()
ctx.send(np.ones(100_000), 1)
ctx._portal.loop.call_soon_threadsafe(lambda: (ctx.close(), closed.set()))
closed.wait()
"""
    url = f"tcp://127.0.0.1:{free_port()}"
    with (
        subprocess.Popen([sys.executable, "-c", program, url]) as sender,
        aiocoll.blocking.connect(url, rank=1, size=2, transport="tcp") as ctx,
    ):
        assert ctx.recv().data.sum() == 100_000
        with pytest.raises(aiocoll.PeerLostError, match="closed its context"):
            ctx.recv(src=0)
    assert sender.returncode == 0


# The asynchronous API


def drop_a_coroutine_inside(ctx, _):
    async def hold():
        async with ctx:
            await asyncio.sleep(0)

    (coroutine := hold()).send(None)
    return coroutine.close


ASYNC_ENDINGS = {
    "abort": lambda ctx, operation: ctx.abort,
    "aexit": drop_a_coroutine_inside,
    "cancel": lambda ctx, operation: operation.cancel,
    "close": lambda ctx, operation: operation.close,
}


@contextlib.contextmanager
def collecting_all_the_time(action, countdown):
    """The collector runs at each allocation, and calls `action` after `countdown` runs. Yields a counter."""

    def tick():
        if next(runs) == countdown:
            action()
        elif running:
            Garbage(tick)

    thresholds, runs, running = gc.get_threshold(), itertools.count(), True
    Garbage(tick)
    gc.set_threshold(1, 10**9, 10**9)
    gc.enable()
    try:
        yield runs
    finally:
        gc.disable()
        gc.set_threshold(*thresholds)
        running, countdown = False, None
        gc.collect(0)


@pytest.mark.slow
@pytest.mark.parametrize("ending", ASYNC_ENDINGS)
@pytest.mark.parametrize("transport", ["inproc", "tcp"])
async def test_a_finalizer_tears_none_of_the_engines_work(ending, transport):
    async def trial(countdown):
        async with aiocoll.local_group(3, transport=transport, chunk_size=16_384, timeout=20) as ranks:
            calls, fired = [ranks[0].allreduce(np.ones(30_000))], []
            end = ASYNC_ENDINGS[ending](ranks[0], calls[0])
            with collecting_all_the_time(lambda: fired.append(end()), countdown) as runs:
                for ctx in ranks[1:]:
                    calls.append(ctx.allreduce(np.ones(30_000)))
                results = await asyncio.gather(*calls, return_exceptions=True)
            for result in results:
                ended = (
                    aiocoll.ClosedError,
                    aiocoll.PeerLostError,
                    aiocoll.AbortedError,
                    asyncio.CancelledError,
                )
                assert isinstance(result, ended) or (
                    isinstance(result, np.ndarray) and (result == 3).all()
                ), (
                    countdown,
                    result,
                )
            if ending in ("cancel", "close"):
                assert await asyncio.gather(*(ctx.allreduce(np.array(1)) for ctx in ranks)) == [3] * 3
            elif fired:
                with pytest.raises(aiocoll.PeerLostError):
                    await ranks[1].recv(src=0)
            else:
                finalize(end)
            return next(runs)

    points = await trial(None)
    assert points > 5
    for countdown in range(0, points, max(1, points * STRIDE // 400)):
        await trial(countdown)


@pytest.mark.parametrize("ending", ASYNC_ENDINGS)
async def test_another_thread_ends_things_through_the_loop(ending):
    async with aiocoll.local_group(2, timeout=20) as ranks:
        operation = ranks[0].barrier()
        thread = threading.Thread(target=ASYNC_ENDINGS[ending](ranks[0], operation))
        thread.start()
        thread.join()
        assert not operation.done()  # the thread has touched nothing
        with pytest.raises((aiocoll.ClosedError, asyncio.CancelledError)):
            await operation
        with pytest.raises((aiocoll.PeerLostError, aiocoll.AbortedError)):
            await ranks[1].barrier()


@pytest.mark.parametrize("count", [1, 300_000])
@pytest.mark.parametrize("first", [0, 1])
async def test_an_op_may_abort_its_own_context(count, first):
    def add(a, b, out):
        np.add(a, b, out=out)
        ranks[0].abort()

    async with aiocoll.local_group(2, timeout=20) as ranks:
        early = ranks[first].allreduce(np.ones(count), add)
        await asyncio.sleep(0)
        late = ranks[1 - first].allreduce(np.ones(count), add)
        for result in await asyncio.gather(early, late, return_exceptions=True):
            assert isinstance(result, aiocoll.ClosedError | aiocoll.PeerLostError) or np.all(result == 2), (
                result
            )
        with pytest.raises(aiocoll.PeerLostError):
            await ranks[1].barrier()
