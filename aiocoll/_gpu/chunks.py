"""Larger chunks for a call whose buffers are all on GPUs, where each step costs launches and an event.

The context's own size suits the host's caches, and any rank may bring host memory to any call. So the ranks
that are on GPUs find out by a survey whether all are.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from aiocoll._engine.plans import Invocation
from aiocoll._gpu.bridge import Bridge
from aiocoll._gpu.work import part_size
from aiocoll._settings import Settings
from aiocoll.algorithms import Group
from aiocoll_transports.devices.memory import Array, DeviceArray
from aiocoll_transports.protocol.surveys import Survey


class GpuChunks:
    def __init__(self, settings: Settings, ranks: int, usual_size: int) -> None:
        self._usual_size = usual_size
        self._size = 0 if settings.chunk_size else part_size(settings, ranks - 1)

    def offer(self, invocation: Invocation, *arrays: Array) -> Invocation:
        """`invocation`, which works on `arrays`. If they suit larger chunks, it begins with the survey."""
        if (
            self._size > self._usual_size
            and all(type(array) is DeviceArray for array in arrays)
            and sum(array.nbytes for array in arrays) > self._usual_size
        ):
            survey = Survey(self._size)
            invocation.begin_with(partial(_agree, survey), survey)
        return invocation


async def _agree(survey: Survey, group: Group, body: Callable[..., Awaitable[Any]], *args: object) -> Any:
    bridge = Bridge(group)
    ended = bridge.latch(holds=False)
    survey.run(group._devices.comm, bridge.call, ended.open)
    await ended
    return await body(bridge.with_chunk_size(max(survey.least, group.chunk_size)), *args)
