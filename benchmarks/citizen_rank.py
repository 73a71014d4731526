"""One rank of `citizen.py`: large allreduces, beside a ticker and small allreduces in another group."""

import asyncio
from time import monotonic

import numpy as np
from rank import start

TICK = 0.001
PIECE = 1 << 16


def awaitable(library, buf):
    call = library.bind("allreduce", buf)
    return call if library.awaited else lambda: asyncio.to_thread(call)


async def rewrite(array, value):
    """In pieces, so that it is not the rewriting that makes the loop late."""
    for first in range(0, len(array), PIECE):
        array[first : first + PIECE] = value
        await asyncio.sleep(0)


async def program(library, plan):
    buffers = library.zeros(plan["nbytes"] // 4), library.zeros(2)
    large, small = map(np.from_dlpack, buffers)
    allreduce_large, allreduce_small = map(awaitable, (library, await library.twin()), buffers)
    await allreduce_large()
    lateness, small_calls = [], []

    async def work():
        began = monotonic()
        for call in range(1, plan["calls"] + 1):
            await rewrite(large, call + library.rank)
            await allreduce_large()
        return (monotonic() - began) / plan["calls"]

    async def tick():
        while not working.done():
            due = monotonic() + TICK
            await asyncio.sleep(TICK)
            lateness.append(monotonic() - due)

    async def chatter():
        while not small[0]:  # all ranks stop together, once one has said that its work is done
            await asyncio.sleep(TICK)
            began = monotonic()
            small[:] = working.done(), 1
            await allreduce_small()
            small_calls.append((began, monotonic()))

    working = asyncio.create_task(work())
    await asyncio.gather(working, tick(), chatter())
    if (large != library.size * plan["calls"] + sum(range(library.size))).any() or small[1] != library.size:
        raise SystemExit("an allreduce returned a wrong result")
    return {"lateness": lateness, "small": small_calls, "large": working.result()}


if __name__ == "__main__":
    start(program)
