"""One rank of `citizen.py`: large allreduces, beside a ticker and small allreduces in another group."""

import asyncio
from time import monotonic

import numpy as np
from rank import SMALLEST, start

TICK = 0.001


def awaitable(library, buf):
    call = library.bind("allreduce", buf, None)
    return call if library.awaited else lambda: asyncio.to_thread(call)


async def program(library, plan):
    large, small = np.full(plan["nbytes"] // 4, SMALLEST, np.float32), np.zeros(2, np.float32)
    allreduce_large, allreduce_small = awaitable(library, large), awaitable(await library.twin(), small)
    await allreduce_large()
    lateness, small_calls = [], []

    async def work():
        began = monotonic()
        for _ in range(plan["calls"]):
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
            small[0] = working.done()
            began = monotonic()
            await allreduce_small()
            small_calls.append((began, monotonic()))

    working = asyncio.create_task(work())
    await asyncio.gather(working, tick(), chatter())
    if (large != SMALLEST * library.size ** (plan["calls"] + 1)).any():
        raise SystemExit("the large allreduce gave a wrong result")
    return {"lateness": lateness, "small": small_calls, "large": working.result()}


if __name__ == "__main__":
    start(program)
