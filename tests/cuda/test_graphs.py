"""Calls cannot be captured into a CUDA graph, and leave the capture of other work alone."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiocoll
from machine import LONG, cupy, new_stream, pair, run, to_gpu, to_host
from support.groups import assert_same, total, values

GLOBAL_MODE = cupy.cuda.runtime.streamCaptureModeGlobal  # torch's default


@contextlib.contextmanager
def capturing(stream, run=lambda function, *args: function(*args)):
    """Ending a capture raises if it has been spoiled."""
    runtime = cupy.cuda.runtime
    run(runtime.streamBeginCapture, stream.ptr, GLOBAL_MODE)
    try:
        yield
    finally:
        runtime.graphDestroy(run(runtime.streamEndCapture, stream.ptr))


@contextlib.contextmanager
def capturing_on_another_thread():
    with ThreadPoolExecutor(1) as thread:
        stream = thread.submit(new_stream).result()
        with capturing(stream, lambda *call: thread.submit(*call).result()):
            yield


@pytest.mark.parametrize("how", ["current", "given"])
def test_a_capturing_stream_is_refused_by_name(how):
    async def test(a, b):
        stream, buf = new_stream(), to_gpu(np.ones(9))
        refusal = f"captured into a CUDA graph .*{stream.ptr:#x}.*end the capture"
        with capturing(stream), stream if how == "current" else contextlib.nullcontext():
            given = stream if how == "given" else None
            with pytest.raises(aiocoll.DeviceError, match=refusal):
                a.allreduce(buf, stream=given)
            with pytest.raises(aiocoll.DeviceError, match=refusal):
                aiocoll.cuda.wait(given)
        with pytest.raises(aiocoll.AbortedError, match="captured into a CUDA graph"):
            await b.allreduce(np.ones(9))
        await asyncio.gather(a.allreduce(buf, stream=stream), b.allreduce(np.ones(9)))
        assert_same(to_host(buf), np.full(9, 2.0))

    pair(test)


def test_so_is_an_event_that_was_recorded_in_a_capture(knobs):
    async def rank(ctx):
        with capturing(stream := new_stream()):
            event = stream.record()
            with pytest.raises(aiocoll.DeviceError, match="captured into a CUDA graph"):
                await aiocoll.cuda.wait(event)

    run(rank, 1)


@pytest.mark.parametrize("algorithm", ["auto", "cuda_two_shot"])
@pytest.mark.parametrize("where", ["on the loop", "on another thread"])
def test_calls_spoil_nobodys_capture(algorithm, where):
    async def test(*contexts):
        stream, bufs = new_stream(), [to_gpu(values(rank, LONG)) for rank in (0, 1)]
        with capturing(new_stream()) if where == "on the loop" else capturing_on_another_thread():
            calls = [ctx.allreduce(bufs[ctx.rank], algorithm=algorithm, stream=stream) for ctx in contexts]
            await asyncio.gather(*calls)
        assert_same(to_host(bufs[0]), total(2, LONG))

    pair(test)


def test_that_an_unguarded_query_would():
    event = new_stream().record()
    with (
        pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="Invalidated"),
        capturing_on_another_thread(),
    ):
        cupy.cuda.runtime.eventQuery(event.ptr)
