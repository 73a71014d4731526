import asyncio
import concurrent.futures
import contextlib
import gc
import inspect
import math
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from unittest import mock

import numpy as np
import psutil
import pytest

import aiocoll
import aiocoll.blocking
from aiocoll.blocking import _pending
from support.blocking import group, loop_threads, on_each
from support.commands import aiocoll_command
from support.net import free_port


@pytest.fixture(params=["shm", "tcp"])
def pair(request):
    with group(2, transport=request.param, timeout=20) as ranks:
        yield ranks


@contextlib.contextmanager
def handling(number, handler):
    usual = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, usual)


def test_it_has_all_that_the_asynchronous_context_has():
    def public(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert public(aiocoll.blocking.Context) == public(aiocoll.Context)
    assert aiocoll.blocking.Context.scan.__doc__ == aiocoll.Context.scan.__doc__
    parameters = inspect.signature(aiocoll.Context.scan).parameters
    assert list(inspect.signature(aiocoll.blocking.Context.scan).parameters) == [*parameters, "wait"]


@pytest.mark.parametrize("count", [1, 2_000_000])
def test_calls_give_their_results(pair, count):
    def take_part(ctx):
        buf = np.full(count, ctx.rank + 1)
        assert ctx.allreduce(buf) is buf
        assert (buf == 3).all()
        assert ctx.allgather_object(ctx.rank) == [0, 1]
        assert ctx.sendrecv(np.array(ctx.rank), 1 - ctx.rank).data == 1 - ctx.rank
        assert ctx.agree(ctx.rank) is False
        return ctx.stats().calls

    assert min(on_each(take_part, pair)) >= 3


def test_new_lengths_take_the_shortcut_while_ranks_are_late_in_turn(pair):
    def take_part(ctx):
        for length in range(1, 60):
            time.sleep(0.001 * (length % 2 == ctx.rank))
            assert ctx.allreduce(np.full(length, length + ctx.rank)).tolist() == [2 * length + 1] * length

    with mock.patch.object(_pending, "Pending", wraps=_pending.Pending) as made:
        on_each(take_part, pair)
    assert 2 <= made.call_count < 2 * 59  # on a busy machine, many go the long way


@pytest.mark.parametrize("ending", ["close", "abort"])
@pytest.mark.parametrize("pause", [0, 0.001, 0.004, 0.02])
def test_a_repeated_call_hears_that_another_thread_has_ended_its_context(ending, pause):
    with group(2) as pair, concurrent.futures.ThreadPoolExecutor() as threads:
        on_each(lambda ctx: [ctx.barrier() for _ in range(3)], pair)
        waiting = threads.submit(pair[0].barrier)
        time.sleep(pause)
        getattr(pair[0], ending)()
        assert isinstance(waiting.exception(20), aiocoll.ClosedError)


def test_futures_let_one_thread_be_two_ranks(pair):
    futures = [ctx.allreduce(np.full(300_000, step), wait=False) for ctx in pair for step in range(3)]
    assert not concurrent.futures.wait(futures, 20).not_done
    assert [future.result()[-1] for future in futures] == [0, 2, 4] * 2


def test_threads_share_a_context(pair):
    def take_part(job):
        ctx, tag = job
        return [ctx.allreduce(np.full(8 ** (step % 6), tag + step), tag=tag)[-1] for step in range(60)]

    jobs = [(ctx, tag) for ctx in pair for tag in range(3)]
    assert on_each(take_part, jobs) == [[2 * (tag + step) for step in range(60)] for _, tag in jobs]


def test_a_bad_argument_is_raised_by_the_call_and_a_failure_by_the_future(pair):
    waiting = pair[1].allreduce(np.ones(1), wait=False)
    with pytest.raises(TypeError, match="scalar"):
        pair[0].allreduce(1.0, out=1.0, wait=False)
    assert isinstance(waiting.exception(), aiocoll.AbortedError)
    with pytest.raises(aiocoll.CollectiveTimeoutError):
        pair[0].barrier(timeout=0.02)


def test_cancelling_a_future_frees_its_buffer_and_loses_no_message(pair):
    future = pair[0].recv(buf := np.zeros(1), wait=False)
    assert future.cancel()
    assert concurrent.futures.wait([future], 0).done
    pair[1].send(np.ones(1), 0)
    assert (pair[0].recv().data, buf) == (1, 0)


def test_a_callback_may_make_calls(pair):
    totals = concurrent.futures.Future()
    first = pair[0].barrier(wait=False)
    first.add_done_callback(lambda _: totals.set_result(pair[0].allreduce(np.array(1))))
    pair[1].barrier()
    assert pair[1].allreduce(np.array(2)) == totals.result(20) == 3


def test_a_future_with_a_callback_lets_go_of_its_buffer_at_once(pair):
    buffer = np.ones(1)
    future, watch = pair[0].allreduce(buffer, wait=False), weakref.ref(buffer)
    future.add_done_callback(bool)
    gc.disable()
    try:
        pair[1].allreduce(np.ones(1))
        future.result()
        del buffer, future
        deadline = time.monotonic() + 10
        while watch() is not None and time.monotonic() < deadline:
            time.sleep(0.001)
        assert watch() is None
    finally:
        gc.enable()


def test_a_call_from_inside_a_call_is_refused():
    def reenter(ctx):
        with pytest.raises(RuntimeError, match="make this call before or after"):
            ctx.allreduce(aiocoll.Replicas([np.ones(1), np.ones(1)]), lambda a, b, out: ctx.barrier())

    with aiocoll.blocking.connect() as alone:
        reenter(alone)
        alone.barrier()


def test_a_refusal_that_fails_an_op_takes_no_second_place(pair):
    def take_part(ctx):
        def op(a, b, out):  # one function, or the ranks might first find that their calls differ
            if ctx.rank == 0:
                ctx.barrier()

        with pytest.raises(aiocoll.AbortedError if ctx.rank else RuntimeError):
            ctx.allreduce(aiocoll.Replicas([np.ones(1), np.ones(1)]), op)
        return ctx.allreduce(np.array(1))

    assert on_each(take_part, pair) == [2, 2]


def test_what_only_the_blocking_layer_refuses_takes_its_place(pair):
    def source():
        with pytest.raises(RuntimeError, match="before or after"):
            pair[0].allreduce(np.array(2))
        yield "a", np.ones(1)

    def stream(ctx):
        with ctx.broadcast_stream(None if ctx.rank else source(), tag=1) as items:
            return len(list(items))

    futures = [pair[1].allreduce(np.array(n), wait=False) for n in (10, 20, 30)]
    with pytest.raises(ValueError, match="ambiguous"):
        pair[0].allreduce(np.array(1), wait=np.ones(2))
    assert on_each(stream, pair) == [1, 1]
    assert pair[0].allreduce(np.array(3)) == futures.pop().result() == 33
    assert all(isinstance(future.exception(), aiocoll.AbortedError) for future in futures)


def test_ctrl_c_cancels_a_call_and_leaves_the_context_usable(pair):
    def interrupt_once_called():
        while not pair[0].stats().calls:
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)  # to this thread, so that it does not itself end the wait

    threading.Thread(target=interrupt_once_called).start()
    with pytest.raises(KeyboardInterrupt):
        pair[0].allreduce(np.ones(2_000_000), timeout=math.inf)
    with pytest.raises(aiocoll.AbortedError):
        pair[1].allreduce(np.ones(2_000_000))
    assert on_each(lambda ctx: ctx.allreduce(np.array(1)), pair) == [2, 2]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGCHLD])
def test_a_signals_handler_tears_no_work_and_may_use_the_context(number):
    def add(a, b, out):
        signal.raise_signal(number)
        np.add(a, b, out=out)

    def leave(*_):
        ctx.close()
        sys.exit(3)

    buffers, ctx = [np.ones(1), np.ones(1)], aiocoll.blocking.connect()
    with handling(number, leave):
        with pytest.raises(SystemExit, match="3"):
            ctx.allreduce(aiocoll.Replicas(buffers), add)
        assert signal.getsignal(number) is leave
    assert buffers[0] == 2
    assert not loop_threads()


def test_ctrl_c_ends_the_wait_for_another_threads_slow_function():
    def stall(a, b, out):
        stalled.set()
        assert ready.wait(20)
        time.sleep(0.05)
        signal.raise_signal(signal.SIGINT)
        assert interrupted.wait(20)

    def call_behind_it():
        assert stalled.wait(20)
        ready.set()
        ctx.barrier()

    stalled, ready, interrupted = (threading.Event() for _ in range(3))
    with aiocoll.blocking.connect() as ctx, concurrent.futures.ThreadPoolExecutor() as threads:
        slow = threads.submit(ctx.allreduce, aiocoll.Replicas([np.ones(1), np.ones(1)]), stall)
        with pytest.raises(KeyboardInterrupt):
            call_behind_it()
        interrupted.set()
        slow.result()


async def test_it_works_under_a_running_loop(pair):
    loop = asyncio.get_running_loop()
    future = pair[1].allreduce(np.array(2), wait=False)
    assert pair[0].allreduce(np.array(1)) == await asyncio.wrap_future(future) == 3
    assert asyncio.get_running_loop() is loop


def test_derived_contexts_block_too_and_outlive_their_parent():
    def take_part(ctx):
        reversed_ranks = ctx.split(0, key=-ctx.rank)
        ctx.close()
        with reversed_ranks, reversed_ranks.shrink(wait=False).result() as shrunk:
            return reversed_ranks.parent_ranks, shrunk.broadcast_object(ctx.rank)

    with group(2) as ranks:
        assert on_each(take_part, ranks) == [((1, 0), 1)] * 2
        assert not loop_threads()


def test_a_stream_is_a_plain_iterator(pair):
    def failing():
        yield "a", np.ones(1)
        raise KeyError

    def take_part(ctx):
        with (
            pytest.raises(aiocoll.AbortedError if ctx.rank else KeyError),
            ctx.broadcast_stream(None if ctx.rank else failing()) as stream,
        ):
            list(stream)
        weights = {"small": np.arange(3), "large": np.arange(1_000_000)}
        with ctx.broadcast_stream(None if ctx.rank else weights.items()) as stream:
            np.testing.assert_equal(dict(stream), weights)

    on_each(take_part, pair)


@pytest.mark.parametrize("ending", ["close", "abort"])
def test_ending_fails_what_waits_and_leaks_nothing(ending):
    descriptors = psutil.Process().num_fds()
    with group(2) as (ctx, _):
        waiting = ctx.recv(wait=False)
        getattr(ctx, ending)()
        assert isinstance(waiting.exception(20), aiocoll.ClosedError)
        for call in ctx.barrier, ctx.shrink, ctx.__enter__:
            with pytest.raises(aiocoll.ClosedError):
                call()
    assert not loop_threads()
    assert psutil.Process().num_fds() <= descriptors


def test_a_failed_connect_leaves_no_thread():
    with pytest.raises(TypeError, match="unknown option"):
        aiocoll.blocking.connect(chunk=1)
    with pytest.raises(aiocoll.RendezvousError):
        aiocoll.blocking.connect(f"tcp://127.0.0.1:{free_port()}", rank=1, size=2, connect_timeout=0.05)
    assert not loop_threads()


def test_a_program_may_fork_and_exit_without_closing(tmp_path):
    (script := tmp_path / "careless.py").write_text("""
import os, sys, numpy as np, aiocoll.blocking
ctx = aiocoll.blocking.connect()
never = ctx.recv(tag="never", wait=False)
if not os.fork():
    for call in ctx.barrier, never.result:
        try:
            call()
        except aiocoll.ClosedError:
            print("refused")
    ctx.close()
    sys.exit()
os.wait()
print(ctx.allreduce(np.ones(1_000_000))[-1])
""")
    done = aiocoll_command("run", "-n", 2, script, env=os.environ | {"PYTHONWARNINGS": "ignore:This process"})
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(line.split()[1] for line in done.stdout.splitlines()) == ["2.0"] * 2 + ["refused"] * 4


def test_exit_handlers_and_threads_may_make_calls_and_a_child_that_ends_is_no_death(tmp_path):
    program = """
import atexit, multiprocessing, sys, threading, numpy as np, aiocoll.blocking
def root():
    ctx = aiocoll.blocking.connect(sys.argv[1], rank=0, size=2)
    threading.Timer(0.05, lambda: [ctx.broadcast(np.array(n)) for n in (1, 2)]).start()
(child := multiprocessing.get_context("fork").Process(target=root)).start()
atexit.register(lambda: print(ctx.broadcast(np.array(0))))
ctx = aiocoll.blocking.connect(sys.argv[1], rank=1, size=2)
child.join()
print(ctx.broadcast(np.array(0)))
"""
    command = [sys.executable, "-W", "ignore", "-c", program, f"tcp://127.0.0.1:{free_port()}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["1", "2"], "")


def test_a_call_times_out_while_another_thread_has_long_been_waiting(pair):
    ctx, peer = pair
    on_each(lambda each: each.barrier(), pair)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(ctx.recv, np.zeros(1), 1)
        time.sleep(0.15)  # for the progress thread to park
        try:
            with pytest.raises(aiocoll.CollectiveTimeoutError):
                ctx.allreduce(np.zeros(1), timeout=0.05)
        finally:
            peer.send(np.ones(1), 0)
        assert waiting.result().data == 1


def test_a_call_advances_while_its_context_is_asked_questions(pair):
    on_each(lambda each: each.barrier(), pair)
    futures = [ctx.allreduce(np.ones(2_000_000), wait=False) for ctx in pair]
    while not all(future.done() for future in futures):
        for ctx in pair:
            ctx.transport_to(0)
    assert [future.result()[-1] for future in futures] == [2, 2]
