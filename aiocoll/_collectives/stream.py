"""`Stream`: what the caller of `broadcast_stream` holds."""

import asyncio
import time
from types import TracebackType
from typing import Self

from aiocoll._collectives.arguments import check_rank
from aiocoll._collectives.planner import Planner
from aiocoll._collectives.stream_ends import Item, StreamEnd, StreamReceiver, StreamSender
from aiocoll._engine.operation import Operation
from aiocoll._engine.plans import Invocation
from aiocoll_transports.errors import AbortedError, AiocollError
from aiocoll_transports.protocol.observe.wording import name_error

# A task that finds one item after another ready lets the loop turn this often, in seconds.
_TURN_EVERY = 0.0005


def broadcast_stream(
    planner: Planner,
    stream: "Stream",
    items: object,
    root: object,
    out: object,
    like: object,
    cuda_stream: object,
    algorithm: object,
) -> Invocation:
    root = check_rank(root, "root", planner.size)
    signature = planner.signature(
        "broadcast_stream", root=root, algorithm=planner.asked_for("broadcast", algorithm)
    )
    end: StreamEnd
    if planner.rank == root:
        end = StreamSender(planner, root, algorithm, cuda_stream, items)
    elif items is None:
        end = StreamReceiver(planner, root, algorithm, cuda_stream, out, like)
    else:
        raise TypeError(
            f"items is for the root, rank {root}, but rank {planner.rank} gave a {type(items).__name__}; "
            "pass None here, and any arrays to fill as out="
        )
    stream._planner, stream._end = planner, end
    return Invocation(signature, end.run, discard=end.fail)


class Stream:
    """One rank's part in a `broadcast_stream`. Enter it with `async with`, and iterate with `async for`.

    Iteration ends without an error only once every rank has taken every `(name, array)`. Leaving the
    block before that, or cancelling the task while it waits for an item, aborts the stream on all ranks.
    """

    _planner: Planner
    _end: StreamEnd
    _operation: Operation[None]
    _entered = _taking = _complete = False
    _error: BaseException | None = None
    _next_turn = 0.0

    def __init__(self) -> None:
        raise TypeError("a Stream comes from ctx.broadcast_stream(items)")

    def __repr__(self) -> str:
        state = "complete" if self._complete else "running" if self._error is None else "failed"
        return f"<Stream of rank {self._planner.rank}, {state}>"

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("a stream can be entered only once; call broadcast_stream again")
        self._entered = True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if not self._complete:
                await self._abort(error or AbortedError("it left the stream early", self._planner.rank))
        finally:
            if not self._taking:
                await self._end.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        if self._error is not None:
            if isinstance(self._error, AiocollError):
                raise self._error
            raise AbortedError(f"the stream has failed with {name_error(self._error)}", self._planner.rank)
        if self._taking:
            raise RuntimeError("another task is waiting for this stream's next item; iterate in one task")
        if not self._complete:
            self._taking = True
            try:
                if item := await self._take():
                    return item
            except BaseException as error:
                await self._abort(error)
                raise
            finally:
                self._taking = False
            self._complete = True
        raise StopAsyncIteration

    async def _take(self) -> Item | None:
        """None only if the call has succeeded."""
        if not self._entered:
            raise RuntimeError("iterate inside `async with ctx.broadcast_stream(…) as stream`")
        if time.monotonic() > self._next_turn:
            await asyncio.sleep(0)
            self._next_turn = time.monotonic() + _TURN_EVERY
        try:
            if not self._operation.done():
                self._planner.executor.check_usable()
            item = await self._end.take()
            if item is None:
                await self._operation
            return item
        except StopAsyncIteration as error:  # let through, it would pass for the end of the stream
            raise RuntimeError("items or out raised StopAsyncIteration") from error

    async def _abort(self, error: BaseException) -> None:
        """Fail the call, telling the peers of `error`, and wait until its buffers are free."""
        if self._error is not None:
            return
        self._error, traceback = error, error.__traceback__
        try:
            self._operation.throw(error)
            await self._operation
        except BaseException as raised:
            if raised is not error:
                raise
            error.__traceback__ = traceback
